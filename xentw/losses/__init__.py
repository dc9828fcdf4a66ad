"""What the loss means: options, conventions and reductions, on vectors of one number a position."""
