"""Fills an empty Triton from the pool's record, with or without the operator."""
