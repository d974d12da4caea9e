"""STAND-IN: see the package above."""
