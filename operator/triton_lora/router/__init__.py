"""The python model that tokenises, generates and detokenises for all LLM revisions."""
