"""What the commands and the bundle configs call."""
