"""The learner's side of the calls from workers, shards and the driver."""
