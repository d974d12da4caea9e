"""How a revision gets from the store to the traffic."""
