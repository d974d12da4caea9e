"""What narrow number types do to weights: a 4-bit base, and the rounding of an update."""
