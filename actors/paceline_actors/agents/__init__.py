"""How workers collect from envs of several agents."""
