"""Checks an installation through the API server alone, so that it works from anywhere."""
