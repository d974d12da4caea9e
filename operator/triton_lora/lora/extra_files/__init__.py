"""The other files that a trainer saves with an adapter: more weights, settings and modules."""
