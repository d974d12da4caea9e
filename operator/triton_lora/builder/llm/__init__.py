"""Builds language models for the backend `tensorrt-llm`."""
