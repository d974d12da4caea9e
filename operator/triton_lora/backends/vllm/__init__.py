"""Language models on vLLM, inside Triton's python backend."""
