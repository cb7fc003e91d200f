"""What the roles share: settings, spaces, fragments, the wire codec and policy networks."""
