"""The text API: OpenAI's endpoints in front of one pool's adapters."""
