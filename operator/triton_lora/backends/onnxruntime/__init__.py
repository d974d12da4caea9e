"""Serves the merged ONNX model as it is, on a CPU or a GPU."""
