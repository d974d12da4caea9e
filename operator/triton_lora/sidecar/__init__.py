"""Runs beside Triton, and keeps its local repository as the operator orders."""
