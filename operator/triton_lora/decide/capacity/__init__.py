"""GPU memory: what fits on a pod, and which pods an adapter goes on."""
