"""Whole episodes and games, played outside the ledger and replay."""
