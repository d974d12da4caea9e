"""Converts an adapter into the tensors that an engine takes with a request."""
