"""Computes a model's probes, and reads the user's samples."""
