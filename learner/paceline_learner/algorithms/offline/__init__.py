"""The algorithms that train from a dataset. Their `step` is the number of the update."""
