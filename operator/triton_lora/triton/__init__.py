"""Triton's gRPC API, its model configs, and the wording of its errors."""
