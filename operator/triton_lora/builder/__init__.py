"""Checks, exports and builds adapters, in Jobs and on the user's machine. Start at `pipeline`."""
