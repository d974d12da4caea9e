"""Computes the probes of a merged model: inputs, their right answers, and the noise to allow."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_lora.builder.onnx.description import ROUNDING_FILE, SIGNIFICANT_BITS
from triton_lora.builder.onnx.evaluation import Evaluator, mapped
from triton_lora.builder.onnx.patch import Patch
from triton_lora.builder.probes.accumulation import with_fp16_sums
from triton_lora.builder.tasks.definition import Input, sample_inputs
from triton_lora.errors import Refusal
from triton_lora.verification.probes import (
    Probe,
    Probes,
    Tensors,
    is_conclusive,
    joined,
    measure_noise,
    require_finite,
    split_probe,
)

log = logging.getLogger(__name__)

# The judge compares two norms of rounding errors. Over 32 independent values each, chance makes
# one three times the other once in 10**8 trials; over the 2 of one two-label answer, once in 10.
_FEWEST_VALUES = 32
# A relative change of this size is fp32's own rounding.
_NO_EFFECT = 1e-6

Answers = list[dict[str, NDArray[Any]]]


def make_probes(patch: Patch, inputs: Sequence[Input], max_batch_size: int, work: Path) -> Probes:
    """Computes the probes, after `patch.write_model`. Refuses an update lost in rounding."""
    description = patch.description
    unpatched = mapped(description.reference.stored(patch.export))
    # A new head alone makes answers quite unlike the base's. Counting that as the adapter's
    # effect would let an engine pass that has the head and lacks all the rest.
    replaced = {
        name: update.replacement.read()
        for name, update in patch.updates.items()
        if update.replacement
    }
    with TemporaryDirectory(dir=work) as scratch:
        places = patch.write_side(description.reference, Path(scratch, "merged.data"))
        merged = unpatched | mapped({name: places[name] for name in patch.updates})
        batches = _batches(patch, inputs, _changed_tokens(patch, unpatched, merged))

        def answers(evaluator: Evaluator, weights: Tensors) -> Answers:
            return [evaluator.run(batch, weights) for batch in batches]

        exact = Evaluator(patch.export / description.reference.file)
        expected = answers(exact, merged)
        for name in expected[0]:
            require_finite(name, _joined(expected, name))
        base = answers(exact, unpatched | replaced)
        if replaced and _same(base, expected):
            base = answers(exact, unpatched)
        if _same(base, expected):
            raise Refusal(
                "AdapterHasNoEffect",
                f"The adapter changes no output of the {description.fit.task} model. "
                "Check that it was trained, and that the scale is not 0.",
            )
        rounded = answers(Evaluator(patch.export / ROUNDING_FILE), merged)
        summed = None
        if description.precision == "fp16":
            summed = answers(Evaluator(with_fp16_sums(patch.export / ROUNDING_FILE)), merged)

    bits = SIGNIFICANT_BITS[description.precision]

    def noise_in(rough: Answers) -> dict[str, float]:
        return {
            name: measure_noise(_joined(rough, name), _joined(expected, name), bits)
            for name in expected[0]
        }

    whole = map(Probe, batches, base, expected)
    requests = [part for probe in whole for part in split_probe(probe, max_batch_size)]
    probes = Probes(requests, noise_in(rounded), noise_in(summed) if summed else {})
    log.info("%s", patch.survival)
    patch.survival.require_servable(is_conclusive=is_conclusive(probes))
    return probes


def _batches(patch: Patch, inputs: Sequence[Input], tokens: NDArray[Any]) -> list[Tensors]:
    """Returns two batches that differ in size and in every axis that can vary."""
    values_per_row = min(math.prod(map(abs, each.dims)) for each in patch.description.outputs)
    rows = max(3, math.ceil(_FEWEST_VALUES / values_per_row))
    random = np.random.default_rng(0)
    first = sample_inputs(inputs, rows - rows // 3, lambda axis: axis.probed[1], random)
    second = sample_inputs(inputs, rows // 3, lambda axis: axis.probed[0], random)
    if tokens.size:
        for batch in (first, second):
            batch["input_ids"][:, 0] = random.choice(tokens, len(batch["input_ids"]))
    return [first, second]


def _changed_tokens(patch: Patch, unpatched: Tensors, merged: Tensors) -> NDArray[Any]:
    """Returns the tokens whose embeddings changed. Random inputs could miss them."""
    name = patch.description.token_embedding
    if name is None or name not in patch.updates:
        return np.empty(0)
    return np.flatnonzero((unpatched[name] != merged[name]).any(axis=1))


def _joined(answers: Answers, name: str) -> NDArray[np.float64]:
    return joined(answer[name] for answer in answers)


def _same(base: Answers, expected: Answers) -> bool:
    pairs = ((_joined(base, name), _joined(expected, name)) for name in expected[0])
    return all(np.linalg.norm(a - b) <= _NO_EFFECT * np.linalg.norm(b) for a, b in pairs)
