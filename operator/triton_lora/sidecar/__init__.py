"""Runs beside Triton, and pulls models into its local repository as the operator asks."""
