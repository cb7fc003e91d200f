"""One replay shard, and the client that makes many of them act as one buffer."""
