"""The ledger, the training loop and the algorithms."""
