"""Loads, verifies and switches a revision on one Triton. The operator and the sidecar share it."""
