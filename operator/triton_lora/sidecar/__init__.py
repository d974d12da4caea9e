"""Runs beside Triton. It pulls models into the local repository, and fills an empty Triton."""
