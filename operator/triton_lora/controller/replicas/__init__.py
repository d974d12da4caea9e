"""Carries out actions on Triton replicas: load, verify, switch and unload."""
