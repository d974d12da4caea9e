"""Stand-ins for NVIDIA's software that needs a GPU or a container image."""
