"""Every rule of the operator, as pure functions from an observation to a decision."""
