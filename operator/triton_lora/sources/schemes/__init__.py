"""One module for each kind of address, and the HTTP clients that they share."""
