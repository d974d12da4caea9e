"""Inputs with known answers, and the verdict on what a replica answers to them.

A fixed tolerance cannot do this job: the bare base is often within 1% of the adapted model. So the
error is measured against the adapter's own effect, and against the noise of half precision.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from triton_lora.errors import Refusal

Tensors = Mapping[str, NDArray[Any]]

# A correct engine's error was 0.8 to 1.4 times the noise in a CPU simulation of half precision.
# GPU kernels round differently, so leave as much again.
NOISE_ALLOWANCE = 3.0
EFFECT_ALLOWANCE = 0.02
STRENGTH_ALLOWANCE = 0.1
# Noise moves the measured strength too. The allowance grows with it, up to halfway between a
# correct engine (1) and the nearest common fault, half strength (0.5).
WIDEST_STRENGTH_ALLOWANCE = 0.25
# With more noise than this share of the effect, a missing adapter cannot be told from rounding.
CONCLUSIVE_NOISE = 0.5
# Sums in fp16 can make more noise than that, so there the answers themselves say how sure the
# strength is. Estimated from 16 parts, 4 standard errors are passed by chance once in a thousand.
_PARTS_COMPARED, _STANDARD_ERRORS = 16, 4.0
_LONG_ROW = 32

_PARTS = ("inputs", "base", "expected")


@dataclass(frozen=True)
class Probe:
    """One request, with the fp32 answers of the model without and with the adapter."""

    inputs: Tensors
    base: Tensors
    expected: Tensors


@dataclass(frozen=True)
class Probes:
    requests: Sequence[Probe]
    noise: Mapping[str, float]
    """Per output, the L2 error over all requests that half precision or TF32 alone causes."""
    summing_noise: Mapping[str, float] = field(default_factory=dict)
    """The same for an fp16 engine whose kernels keep their sums in fp16 too."""

    def most_noise(self, output: str) -> float:
        return max(self.noise[output], self.summing_noise.get(output, 0.0))

    def to_bytes(self) -> bytes:
        figures = {"noise": self.noise}
        if self.summing_noise:
            figures["summing_noise"] = self.summing_noise
        texts = {
            name: np.frombuffer(json.dumps(dict(each)).encode(), np.uint8)
            for name, each in figures.items()
        }
        return safetensors.numpy.save(texts | pack_requests(self.requests))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Probes":
        tensors = safetensors.numpy.load(data)
        noise = json.loads(tensors.pop("noise").tobytes())
        summing = tensors.pop("summing_noise", None)
        summing_noise = {} if summing is None else json.loads(summing.tobytes())
        return cls(unpack_requests(tensors), noise, summing_noise)


def pack_requests(requests: Sequence[Probe]) -> dict[str, NDArray[Any]]:
    return {
        f"{index}/{part}/{name}": np.ascontiguousarray(tensor)
        for index, probe in enumerate(requests)
        for part in _PARTS
        for name, tensor in getattr(probe, part).items()
    }


def unpack_requests(tensors: Tensors) -> list[Probe]:
    requests: dict[int, dict[str, dict[str, NDArray[Any]]]] = {}
    for key, tensor in tensors.items():
        index, part, name = key.split("/", 2)
        requests.setdefault(int(index), {each: {} for each in _PARTS})[part][name] = tensor
    return [Probe(**requests[index]) for index in sorted(requests)]


def split_probe(probe: Probe, size: int) -> Iterator[Probe]:
    rows = len(next(iter(probe.inputs.values())))
    for start in range(0, rows, size):
        yield Probe(
            *(
                {name: tensor[start : start + size] for name, tensor in part.items()}
                for part in (probe.inputs, probe.base, probe.expected)
            )
        )


@dataclass(frozen=True)
class Verdict:
    error: float
    """The largest error of any output, as a share of the adapter's effect on it."""
    conclusive: bool
    """Whether the answers show the adapter. A weak one cannot be told from rounding."""


def judge(probes: Probes, answers: Sequence[Tensors]) -> Verdict:
    """Refuses answers that are not those of the adapted model."""
    shares = []
    for name, noise in probes.noise.items():
        for probe, answer in zip(probes.requests, answers, strict=True):
            if name not in answer or answer[name].shape != probe.expected[name].shape:
                raise _wrong(name, f"is missing or not of shape {probe.expected[name].shape}")
        actual = joined(answer[name] for answer in answers)
        expected = joined(probe.expected[name] for probe in probes.requests)
        base = joined(probe.base[name] for probe in probes.requests)
        if not np.isfinite(actual).all():
            raise _wrong(name, "holds NaN or infinity (if fp16 overflows, use bf16 or fp32)")

        effect = float(np.linalg.norm(expected - base))
        error = float(np.linalg.norm(actual - expected))
        limit = max(NOISE_ALLOWANCE * probes.most_noise(name), EFFECT_ALLOWANCE * effect)
        if error > limit:
            raise _wrong(
                name,
                f"is off by {error:.3g}, where {limit:.3g} is allowed "
                f"and the adapter's whole effect is {effect:.3g}",
            )
        if noise < CONCLUSIVE_NOISE * effect:
            strength = float((actual - base) @ (expected - base)) / effect**2
            allowance = min(max(STRENGTH_ALLOWANCE, noise / effect), WIDEST_STRENGTH_ALLOWANCE)
            if name in probes.summing_noise:
                strength, standard_error = _surest_strength(probes, answers, name)
                needed = max(_STANDARD_ERRORS * standard_error, WIDEST_STRENGTH_ALLOWANCE)
                allowance = max(allowance, min(needed, probes.most_noise(name) / effect))
            if abs(strength - 1) > allowance:
                raise _wrong(name, f"shows the adapter at {strength:.2f} times its strength")
            if allowance < 2 * WIDEST_STRENGTH_ALLOWANCE:
                shares.append(error / effect)
    return Verdict(error=max(shares, default=0.0), conclusive=bool(shares))


def _surest_strength(probes: Probes, answers: Sequence[Tensors], name: str) -> tuple[float, float]:
    """Returns the adapter's strength in the answers, and its standard error."""
    parts = (
        [answer[name] for answer in answers],
        [probe.expected[name] for probe in probes.requests],
        [probe.base[name] for probe in probes.requests],
    )
    estimates = [_strength(*map(joined, parts))]
    if all(each.shape[-1] >= _LONG_ROW for each in parts[0]):
        # Rounding shifts all of a token's logits together, which hides what the rest shows well.
        centred = (joined(e - e.mean(-1, np.float64, keepdims=True) for e in p) for p in parts)
        estimates.append(_strength(*centred))
    return min(estimates, key=lambda each: each[1])


def _strength(
    actual: NDArray[np.float64], expected: NDArray[np.float64], base: NDArray[np.float64]
) -> tuple[float, float]:
    """Returns the strength, and its jackknife error: how far it moves without each part."""
    effect = expected - base
    shown, whole = (
        np.array([part.sum() for part in np.array_split(each * effect, _PARTS_COMPARED)])
        for each in (actual - base, effect)
    )
    if not (rest := whole.sum() - whole).all():
        return (float(shown.sum() / whole.sum()) if whole.any() else 1.0), math.inf
    without = (shown.sum() - shown) / rest
    return float(shown.sum() / whole.sum()), float(without.std() * (_PARTS_COMPARED - 1) ** 0.5)


def is_conclusive(probes: Probes) -> bool:
    """Returns whether a correct model's answers show the adapter above the noise."""
    return judge(probes, [probe.expected for probe in probes.requests]).conclusive


def require_finite(name: str, values: NDArray[Any]) -> None:
    if not np.isfinite(values).all():
        raise Refusal(
            "NonFiniteOutputs",
            f"With the adapter, {name} holds NaN or infinity even in fp32. "
            "Lower the scale, or check that its training did not diverge.",
        )


def joined(tensors: Iterable[NDArray[Any]]) -> NDArray[np.float64]:
    return np.concatenate([tensor.astype(np.float64).ravel() for tensor in tensors])


def _wrong(output: str, finding: str) -> Refusal:
    return Refusal("WrongAnswers", f"it gives wrong answers to its probes: {output} {finding}")


def measure_noise(rounded: NDArray[np.float64], exact: NDArray[np.float64], bits: int) -> float:
    """Returns the error that a correct engine makes by rounding alone."""
    # No engine can be expected to do better than the rounding of its answer alone.
    size = float(np.linalg.norm(exact))
    least = max(2.0 ** -(bits + 1) * size, float(np.finfo(np.float16).smallest_normal))
    measured = float(np.linalg.norm(rounded - exact))
    return max(measured, least) if math.isfinite(measured) else least
