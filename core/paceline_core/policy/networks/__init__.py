"""The networks that policies and critics are made of."""
