import os

SOAK = int(os.environ.get("SOAK") or 1)
"""Multiplies the seeds and the histories. Above 1, no crash point is left out."""
