"""Sharded modules, and all that joins them to the Rust engine."""
