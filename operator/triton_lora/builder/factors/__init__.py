"""Runtime adapters for ONNX and TensorRT: one engine that takes the LoRA factors as an input."""
