"""Launchers put roles somewhere and end them again. They carry no training data."""
