"""The steps that run as Jobs: the builder's work, between the sources and the store."""
