"""Kubernetes, Triton and S3. Each client library is imported here and nowhere else."""
