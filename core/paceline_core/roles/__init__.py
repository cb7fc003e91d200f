"""What every role has, whichever launcher runs it."""
