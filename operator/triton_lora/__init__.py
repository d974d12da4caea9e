"""Takes a LoRA adapter from a Kubernetes manifest to verified traffic on NVIDIA Triton."""
