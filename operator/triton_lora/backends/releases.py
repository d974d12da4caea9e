"""NVIDIA's monthly releases. Its Triton and TensorRT images of one release share a TensorRT."""

import re

_RELEASE = re.compile(r"(?<![0-9.])[2-9][0-9]\.(0[1-9]|1[0-2])(?![0-9.])")


def release_of(image: str) -> str | None:
    """Returns `25.10` for `tritonserver:25.10-py3`, or None if the tag names no release."""
    # The TensorRT-LLM images bring a TensorRT of their own.
    return None if "trtllm" in _tag(image) else llm_release_of(image)


def llm_release_of(image: str) -> str | None:
    match = _RELEASE.search(_tag(image))
    return match[0] if match else None


def _tag(image: str) -> str:
    return image.partition("@")[0].rpartition("/")[2].partition(":")[2]
