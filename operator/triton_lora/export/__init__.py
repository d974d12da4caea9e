"""A Triton repository that needs no operator, as a folder or as a SageMaker archive."""
