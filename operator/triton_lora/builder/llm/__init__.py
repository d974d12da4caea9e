"""What every backend that generates text needs: a model's sizes, tokens, probes and samples."""
