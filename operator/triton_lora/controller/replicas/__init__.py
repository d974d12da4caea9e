"""Reads each Triton replica, and runs the operator's actions on it."""
