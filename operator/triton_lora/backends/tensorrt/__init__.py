"""Builds the merged ONNX model into a TensorRT engine."""
