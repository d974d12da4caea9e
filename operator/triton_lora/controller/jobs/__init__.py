"""Creates and deletes the Jobs that `decide` asks for."""
