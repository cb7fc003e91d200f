"""One flat mapping for users; typed groups of it for the parts of a run."""
