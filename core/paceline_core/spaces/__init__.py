"""Observation and action spaces as plain data, and their values as columns of arrays."""
