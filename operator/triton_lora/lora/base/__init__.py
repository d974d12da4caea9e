"""The base model that an adapter is merged into."""
