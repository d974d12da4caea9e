import os

SOAK = int(os.environ.get("SOAK") or 1)
"""Multiplies seeds, histories and fuzzed inputs. Above 1, no crash point is left out."""
