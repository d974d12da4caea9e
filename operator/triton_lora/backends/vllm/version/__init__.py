"""Runs inside Triton, which has vLLM, but not this package."""
