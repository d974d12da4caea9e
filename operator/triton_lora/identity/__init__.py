"""What the operator and its Jobs agree on: keys, names, stored records, requests and results."""
