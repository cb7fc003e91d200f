"""Experience as it travels and is stored: fragments, their wire format, and saved state."""
