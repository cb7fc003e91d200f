"""The shards of a run, used as one buffer."""
