"""A local cluster of real programs that needs no root, Docker or GPU."""
