"""How each library spells its keys and stores its settings."""
