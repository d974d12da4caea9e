"""Keeps a pool's record and its resources' histories up to date."""
