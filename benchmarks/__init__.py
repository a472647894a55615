"""Shardwright beside its peers, in one run. `make bench` runs it; `rows/` lists the rows."""
