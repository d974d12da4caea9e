"""The file formats of weights, read without torch."""
