"""One folder for each backend. `registry` says what a folder must hold."""
