"""What the kubectl plugin reads, judges and changes. `cli` only parses its flags."""
