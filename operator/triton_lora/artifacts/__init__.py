"""What the operator and its Jobs agree on: identity, the store, requests and results."""
