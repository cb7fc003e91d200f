"""Finds the user's code, and takes it to the roles."""
