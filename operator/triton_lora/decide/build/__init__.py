"""Which Jobs must run to get a revision's models into the store."""
