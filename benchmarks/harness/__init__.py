"""Runs the speed benchmark's contestants, and compares them."""
