"""How roles call each other."""
