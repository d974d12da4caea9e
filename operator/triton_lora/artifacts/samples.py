"""The user's own requests, with the answers that the model gave in training.

Probes come from the base that was named, so only these can show that it is the wrong one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from triton_lora.artifacts.probes import (
    NOISE_ALLOWANCE,
    Probe,
    Probes,
    Tensors,
    joined,
    pack_requests,
    unpack_requests,
)
from triton_lora.errors import Refusal

SAMPLES_FILE = "samples.safetensors"


def samples_to_bytes(samples: Sequence[Probe]) -> bytes:
    return safetensors.numpy.save(pack_requests(samples))


def samples_from_bytes(data: bytes) -> list[Probe]:
    return unpack_requests(safetensors.numpy.load(data))


def judge_samples(
    samples: Sequence[Probe], answers: Sequence[Tensors], tolerance: float, probes: Probes
) -> None:
    """The precision's own noise, as the probes measured it, comes on top of the tolerance."""
    for number, (sample, answer) in enumerate(zip(samples, answers, strict=True), start=1):
        for name, expected in sample.expected.items():
            _require_comparable(number, name, expected, answer)
            size = np.linalg.norm(joined(probe.expected[name] for probe in probes.requests))
            limit = tolerance + NOISE_ALLOWANCE * probes.noise[name] / max(float(size), 1e-30)
            error = np.linalg.norm(answer[name] - expected) / np.linalg.norm(expected)
            if not error <= limit:
                raise Refusal(
                    "SamplesDiffer",
                    f"{name} of sample {number} is off by {error:.1%}, where {limit:.1%} is "
                    "allowed. Check that the base and the scale are those of training, and that "
                    "the samples were made in eval mode; or raise samples.tolerance",
                )


def _require_comparable(
    number: int, name: str, expected: NDArray[Any], answer: Mapping[str, NDArray[Any]]
) -> None:
    if name not in answer:
        problem = f"names {name}, and the model's outputs are {', '.join(answer)}"
    elif answer[name].shape != expected.shape:
        problem = f"has {name} of shape {expected.shape}, and the model gives {answer[name].shape}"
    else:
        return
    raise Refusal("InvalidSamples", f"sample {number} {problem}. Correct the samples")
