"""Exports a base to ONNX once, and patches each adapter into that graph."""
