"""What the criterions log."""
