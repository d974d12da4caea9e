"""Writes the shared engine's ONNX model, once it has shown that it equals merged weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from triton_lora.builder.factors.graphs import set_values, with_updates
from triton_lora.builder.factors.layout import Layout
from triton_lora.builder.factors.limits import FACTORS, SCALE, needs_merging
from triton_lora.builder.factors.rewrite import load_trunk, take_factors
from triton_lora.builder.onnx.description import Description
from triton_lora.builder.onnx.evaluation import Evaluator, mapped
from triton_lora.builder.onnx.patch import write_model
from triton_lora.builder.tasks.definition import Input, sample_inputs
from triton_lora.identity.signature import Signature, TensorSpec
from triton_lora.lora.formats.dtypes import Floats
from triton_lora.verification.probes import Tensors

_ROWS, _RANK = 2, 2
# The trial's updates, as a share of the weights, and its error, as a share of their effect.
_STRENGTH, _TOLERANCE = 0.2, 0.01


class EngineModel(NamedTuple):
    files: dict[str, Path]
    inputs: list[Input]
    signature: Signature
    outputs: list[TensorSpec]
    """Without the batch dimension, which the signature of an engine that cannot mix has."""
    answer: Tensors
    """To the trial."""


def write_engine(
    export: Path,
    description: Description,
    layout: Layout,
    tensors: Sequence[Input],
    max_batch_size: int,
    out: Path,
) -> EngineModel:
    first, second = _try_factors(export, description, layout, tensors)
    known, outputs = {each.name: each for each in description.outputs}, []
    for name, answer in first.items():
        sizes = zip(answer.shape[1:], second[name].shape[1:], strict=True)
        dims = [one if one == other else -1 for one, other in sizes]
        outputs.append(known.get(name) or TensorSpec(name=name, datatype="FP32", dims=dims))
    served = description.served
    model = load_trunk(export / served.file, served.weights, layout)
    take_factors(model.graph, served.weights, layout)
    used = {each.name for each in model.graph.input}
    set_values(model.graph.input, [e for e in model.graph.input if e.name not in served.weights])
    declared = (
        onnx.helper.make_tensor_value_info(
            e.name, onnx.TensorProto.FLOAT, ["batch", *(d if d > 0 else None for d in e.dims)]
        )
        for e in outputs
    )
    set_values(model.graph.output, declared)
    weights = {name: each for name, each in served.stored(export).items() if name in used}
    inputs = [*tensors, layout.input, SCALE]
    # Triton gives every input of a model that it batches a row for each of the batch's.
    signature = Signature(
        inputs=[each.spec(with_batch=not layout.mixes) for each in inputs],
        outputs=outputs if layout.mixes else [e.replace(dims=[-1, *e.dims]) for e in outputs],
        max_batch_size=max_batch_size if layout.mixes else 0,
    )
    return EngineModel(write_model(model, weights, out), inputs, signature, outputs, first)


def _try_factors(
    export: Path, description: Description, layout: Layout, tensors: Sequence[Input]
) -> tuple[Tensors, Tensors]:
    """Runs rows with different factors and strengths. Returns answers of two shapes.

    An adapter's probes have the same factors in every row, so only this shows that a model keeps
    its rows apart where factors are applied.
    """
    graph, random = description.reference, np.random.default_rng(0)
    plain, rewritten = (load_trunk(export / graph.file, graph.weights, layout) for _ in range(2))
    weights = mapped({n: e for n, e in graph.stored(export).items() if n in layout.cut.trunk})
    take_factors(rewritten.graph, graph.weights, layout)
    factors = np.concatenate(
        [
            random.standard_normal((_ROWS if layout.mixes else 1, size, _RANK))
            * np.sqrt(_STRENGTH * weights[name][:16].std() / np.sqrt(_RANK))
            for name, shape in layout.layers.items()
            for size in shape
        ],
        axis=1,
    ).astype(np.float16 if layout.is_half else np.float32)
    scales = np.array([[1], [0.5 if layout.by_row else 1]], np.float32)
    requests = [
        sample_inputs(tensors, _ROWS, lambda axis: axis.probed[1], random),
        sample_inputs(tensors, _ROWS, lambda axis: axis.probed[0], random),
    ]
    engine = Evaluator(rewritten.SerializeToString())
    try:
        answers = [
            engine.run({**e, FACTORS: factors, SCALE.name: scales}, weights) for e in requests
        ]
    except Exception as error:  # onnxruntime's errors share no other class
        raise needs_merging(f"This model does not run with factors: {error!s:.300}") from error
    merged = Evaluator(with_updates(plain, layout.layers, SCALE.name))
    for row in range(_ROWS):
        parts = _split(factors[row % len(factors)].astype(np.float32), layout)
        right, bare = (
            merged.run({**requests[0], SCALE.name: scales[row, None] * on}, weights | parts)
            for on in (1, 0)
        )
        for name, answer in answers[0].items():
            off = np.linalg.norm(answer[row] - right[name][row])
            effect = np.linalg.norm(right[name][row] - bare[name][row])
            if not off <= _TOLERANCE * effect + 1e-4 * np.linalg.norm(right[name][row]):
                raise needs_merging(f"With factors as an input, this model gives a wrong {name}")
    return answers[0], answers[1]


def _split(factors: Floats, layout: Layout) -> dict[str, Floats]:
    parts, start = {}, 0
    for name, (rows, columns) in layout.layers.items():
        parts[f"{name}:left"] = factors[start : start + rows]
        parts[f"{name}:right"] = factors[start + rows : start + rows + columns].T.copy()
        start += rows + columns
    return parts
