"""What a trainer leaves beside an adapter: more weights, settings and modules."""
