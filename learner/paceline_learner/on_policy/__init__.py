"""Training in rounds, on each step soon after it was taken."""
