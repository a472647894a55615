//! Shardwright's core.
