"""Runs inside Triton, which has NumPy and tokenizers, but not this package."""
