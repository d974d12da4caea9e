"""Which revision an adapter's spec asks for."""
