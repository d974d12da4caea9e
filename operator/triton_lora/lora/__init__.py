"""Reduces every adapter layout to one list of weight updates, with NumPy alone."""
