"""A live run, as the driver sees it: starts it, watches it, saves it and restarts it."""
