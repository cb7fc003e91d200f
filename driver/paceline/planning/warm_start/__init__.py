"""What a run takes over before its first step."""
