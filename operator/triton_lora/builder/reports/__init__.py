"""What `triton-lora inspect` prints."""
