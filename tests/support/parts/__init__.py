"""Makes and checks parts of the product without a run."""
