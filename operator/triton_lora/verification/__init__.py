"""Judges a model's answers against its probes and the user's samples."""
