"""STAND-IN for Triton's tensorrtllm backend, which needs a GPU and NVIDIA's container image.

It generates for real, with NumPy on the CPU, from the engines of the stand-in toolchain. Triton
loads a copy of this package in the sandbox's own Python, so it imports nothing else of ours.
"""
