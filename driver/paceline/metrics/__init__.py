"""Tells Prometheus, TensorBoard and trackers of a run."""
