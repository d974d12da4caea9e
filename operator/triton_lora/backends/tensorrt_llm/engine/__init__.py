"""Builds an engine with NVIDIA's toolchain, or reads one that the user has built."""
