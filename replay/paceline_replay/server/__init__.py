"""One replay shard."""
