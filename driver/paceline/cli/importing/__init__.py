"""`paceline import`: RLlib's experiments and RL Zoo's entries, as Paceline's settings."""
