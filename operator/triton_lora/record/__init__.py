"""What a pool serves and has served, kept in the store so that it outlasts operator and status."""
