"""Training from Python: a live run, and the functions that start one."""
