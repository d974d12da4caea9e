"""The store's clean-up: what must be kept, and the removal of the rest."""
