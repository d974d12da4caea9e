"""Computes the probes of a model: inputs, their right answers, and the noise to allow."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_lora.builder.onnx.description import ROUNDING_FILE, SIGNIFICANT_BITS, Description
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


@dataclass(frozen=True)
class Subject:
    """The graphs and the fp32 weights from which probes are computed."""

    description: Description
    reference: Path
    rounding: Path
    adapted: Tensors
    bare: Tensors
    """The base's own."""
    replaced: Tensors
    """The weights that the adapter brings whole, such as a head."""


def probe_merged(patch: Patch, inputs: Sequence[Input], max_batch_size: int, work: Path) -> Probes:
    """Computes the probes, after `patch.write_model`. Refuses an update lost in rounding."""
    export, graph = patch.export, patch.description.reference
    bare = mapped(graph.stored(export))
    replaced = {name: e.replacement.read() for name, e in patch.updates.items() if e.replacement}
    with TemporaryDirectory(dir=work) as scratch:
        places = patch.write_side(graph, Path(scratch, "merged.data"))
        merged = bare | mapped({name: places[name] for name in patch.updates})
        graphs = export / graph.file, export / ROUNDING_FILE
        subject = Subject(patch.description, *graphs, merged, bare, replaced)
        probes = make_probes(subject, inputs, max_batch_size, _changed_tokens(patch, bare, merged))
    log.info("%s", patch.survival)
    patch.survival.require_servable(is_conclusive=is_conclusive(probes))
    return probes


def make_probes(
    subject: Subject, inputs: Sequence[Input], max_batch_size: int, tokens: Sequence[int] = ()
) -> Probes:
    """`tokens` are those whose embeddings changed. Random inputs could miss them."""
    description = subject.description
    batches = _batches(description, inputs, tokens)

    def answers(evaluator: Evaluator, weights: Tensors) -> Answers:
        return [evaluator.run(batch, weights) for batch in batches]

    def rough_answers() -> tuple[Answers, Answers | None]:
        # These graphs have so many nodes that optimising them takes longer than running them.
        rounded = answers(Evaluator(subject.rounding, optimise=False), subject.adapted)
        if description.precision != "fp16":
            return rounded, None
        summing = Evaluator(with_fp16_sums(subject.rounding), optimise=False)
        return rounded, answers(summing, subject.adapted)

    # Batches this small leave cores idle.
    with ThreadPoolExecutor(1) as meanwhile:
        rough, exact = meanwhile.submit(rough_answers), Evaluator(subject.reference)
        expected = answers(exact, subject.adapted)
        for name in expected[0]:
            require_finite(name, _joined(expected, name))
        # A new head alone makes answers quite unlike the base's. Counting that as the adapter's
        # effect would let an engine pass that has the head and lacks all the rest.
        base = answers(exact, {**subject.bare, **subject.replaced})
        if subject.replaced and _same(base, expected):
            base = answers(exact, subject.bare)
    if _same(base, expected):
        raise Refusal(
            "AdapterHasNoEffect",
            f"The adapter changes no output of the {description.fit.task} model. "
            "Check that it was trained, and that the scale is not 0.",
        )
    rounded, summed = rough.result()

    bits = SIGNIFICANT_BITS[description.precision]

    def noise_in(rough: Answers) -> dict[str, float]:
        return {
            name: measure_noise(_joined(rough, name), _joined(expected, name), bits)
            for name in expected[0]
        }

    whole = map(Probe, batches, base, expected)
    requests = [part for probe in whole for part in split_probe(probe, max_batch_size)]
    return Probes(requests, noise_in(rounded), noise_in(summed) if summed else {})


def _batches(
    description: Description, inputs: Sequence[Input], tokens: Sequence[int]
) -> list[Tensors]:
    """Returns two batches that differ in size and in every axis that can vary."""
    values_per_row = min(math.prod(map(abs, each.dims)) for each in description.outputs)
    rows = max(3, math.ceil(_FEWEST_VALUES / values_per_row))
    random = np.random.default_rng(0)
    first = sample_inputs(inputs, rows - rows // 3, lambda axis: axis.probed[1], random)
    second = sample_inputs(inputs, rows // 3, lambda axis: axis.probed[0], random)
    if tokens:
        for batch in (first, second):
            batch["input_ids"][:, 0] = random.choice(tokens, len(batch["input_ids"]))
    return [first, second]


def _changed_tokens(patch: Patch, unpatched: Tensors, merged: Tensors) -> list[int]:
    name = patch.description.token_embedding
    if name is None or name not in patch.updates:
        return []
    return list(np.flatnonzero((unpatched[name] != merged[name]).any(axis=1)))


def _joined(answers: Answers, name: str) -> NDArray[np.float64]:
    return joined(answer[name] for answer in answers)


def _same(base: Answers, expected: Answers) -> bool:
    pairs = ((_joined(base, name), _joined(expected, name)) for name in expected[0])
    return all(np.linalg.norm(a - b) <= _NO_EFFECT * np.linalg.norm(b) for a, b in pairs)
