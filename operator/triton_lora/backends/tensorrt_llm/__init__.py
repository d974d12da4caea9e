"""Serves language models on TensorRT-LLM, merged or as runtime adapters."""
