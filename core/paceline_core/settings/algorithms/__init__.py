"""Each algorithm's name, defaults and own settings."""
