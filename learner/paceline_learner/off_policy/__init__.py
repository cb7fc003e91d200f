"""Training from replay."""
