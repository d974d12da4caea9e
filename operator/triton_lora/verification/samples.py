"""The user's own requests, with the answers that the model gave in training.

Probes come from the base that was named, so only these can show that it is the wrong one.
"""

import math
from collections.abc import Sequence

import numpy as np
import safetensors.numpy

from triton_lora.errors import Refusal
from triton_lora.identity.signature import Signature
from triton_lora.verification.probes import (
    NOISE_ALLOWANCE,
    Probe,
    Probes,
    Tensors,
    joined,
    pack_requests,
    unpack_requests,
)

SAMPLES_FILE = "samples.safetensors"
_LARGEST_ANSWER = 64 * 2**20


def samples_to_bytes(samples: Sequence[Probe]) -> bytes:
    return safetensors.numpy.save(pack_requests(samples))


def samples_from_bytes(data: bytes) -> list[Probe]:
    return unpack_requests(safetensors.numpy.load(data))


def require_sendable(samples: Sequence[Probe], signature: Signature) -> None:
    """Refuses a sample with an unknown output, or whose answer would be too large to hold."""
    outputs = [each.name for each in signature.outputs]
    for number, sample in enumerate(samples, start=1):
        if unknown := sorted(set(sample.expected) - set(outputs)):
            raise _invalid(number, f"names {unknown[0]}, and the outputs are {', '.join(outputs)}")
        shapes = [(sample.inputs[each.name].shape, each.dims) for each in signature.inputs]
        varying = (
            n for shape, dims in shapes for n, dim in zip(shape[1:], dims, strict=True) if dim < 0
        )
        longest, rows = max(varying, default=1), shapes[0][0][0]
        values = sum(math.prod(longest if d < 0 else d for d in e.dims) for e in signature.outputs)
        if 4 * rows * values > _LARGEST_ANSWER:
            raise _invalid(
                number, f"is too long: its answer would exceed {_LARGEST_ANSWER >> 20} MiB"
            )


def judge_sample(
    number: int, sample: Probe, answer: Tensors, tolerance: float, probes: Probes
) -> None:
    """Refuses an answer that is off by more than the tolerance plus the precision's noise."""
    for name, expected in sample.expected.items():
        if (shape := answer[name].shape) != expected.shape:
            raise _invalid(
                number, f"has {name} of shape {expected.shape}, and the model gives {shape}"
            )
        size = np.linalg.norm(joined(probe.expected[name] for probe in probes.requests))
        limit = tolerance + NOISE_ALLOWANCE * probes.most_noise(name) / max(float(size), 1e-30)
        error = np.linalg.norm(answer[name] - expected) / np.linalg.norm(expected)
        if not error <= limit:
            raise Refusal(
                "SamplesDiffer",
                f"{name} of sample {number} is off by {error:.1%}, where {limit:.1%} is allowed. "
                "Check that the base and the scale are those of training, and that the samples "
                "were made in eval mode; or raise samples.tolerance",
            )


def _invalid(number: int, problem: str) -> Refusal:
    return Refusal("InvalidSamples", f"sample {number} {problem}. Correct the samples")


def invalid_samples(problem: str) -> Refusal:
    return Refusal("InvalidSamples", f"The samples {problem}.")
