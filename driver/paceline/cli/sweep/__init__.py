"""`paceline sweep`."""
