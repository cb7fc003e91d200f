"""Tells Prometheus and TensorBoard of a run."""
