"""`triton-lora demo`: the whole job on the sandbox, as a user would do it."""
