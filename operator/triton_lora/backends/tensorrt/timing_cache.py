"""TensorRT's kernel timings, as they are stored. The adapters of a base have the same layers."""

import hashlib

_FORMAT = b"triton-lora timing cache 1"


def seal(timings: bytes, version: str) -> bytes:
    digest = hashlib.sha256(timings).hexdigest()
    return b"\n".join([_FORMAT, version.encode(), digest.encode(), timings])


def unseal(stored: bytes, version: str) -> bytes:
    """Empty where it is stale or damaged: TensorRT would trust what it finds in there."""
    timings = stored.split(b"\n", 3)[-1]
    return timings if seal(timings, version) == stored else b""
