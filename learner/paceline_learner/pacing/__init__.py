"""Holds the training intensity: who may sample, and which updates are due."""
