"""What the operator knows of each pool between reconciles."""
