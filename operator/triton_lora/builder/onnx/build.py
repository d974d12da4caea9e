"""From an export and an adapter to the files that Triton loads, and their probes. No torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from triton_lora.api.adapter import DeviceMemory
from triton_lora.api.recipe import EngineSettings, MergeOptions
from triton_lora.backends.onnxruntime import build as onnxruntime
from triton_lora.backends.tensorrt import build as tensorrt
from triton_lora.builder.onnx.description import read_description
from triton_lora.builder.onnx.patch import match_updates
from triton_lora.builder.probes.probing import make_probes
from triton_lora.builder.sentences.modules import trained_updates
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.definition import NUMPY_TYPES, Axis, Input
from triton_lora.identity.signature import Signature, TensorSpec
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.labels import labels_of
from triton_lora.lora.plan import plan_merge
from triton_lora.lora.precision.survival import Survival
from triton_lora.verification.probes import Probes

_BACKENDS = {"onnxruntime": onnxruntime.package, "tensorrt": tensorrt.package}


@dataclass(frozen=True)
class BuiltModel:
    files: dict[str, Path]
    """By their names in Triton's version folder. One that is unchanged lies in the export."""
    signature: Signature
    probes: Probes
    toolchain: dict[str, str]
    """The versions of the libraries that made it."""
    timings: bytes | None
    survival: Survival
    device_memory: DeviceMemory | None = None


def build_model(
    export: Path,
    base: BaseIndex,
    adapter: Path,
    options: MergeOptions,
    engine: EngineSettings,
    out: Path,
    timings: bytes = b"",
) -> BuiltModel:
    description = read_description(export)
    if engine.backend is None or engine.precision != description.precision:
        raise ValueError("the settings must name a backend, and the precision of the export")
    inputs = task_definition(description.fit.task).inputs(description.config, engine)
    plan = plan_merge(adapter, base, options)
    if modules := description.fit.sentence:
        plan = replace(plan, updates=[*plan.updates, *trained_updates(plan.folder, modules)])
    patch = match_updates(export, description, plan)

    out.mkdir(parents=True, exist_ok=True)
    onnx = patch.write_model(out)
    # Before the engine, which takes minutes: this step can still refuse the adapter.
    probes = make_probes(patch, inputs, engine.max_batch_size, out)
    packaged = _BACKENDS[engine.backend](onnx, inputs, engine, out, timings)
    for path in set(onnx.values()) - set(packaged.files.values()):
        if path.parent == out:
            path.unlink()
    labels = None
    if description.fit.task.endswith("-classification"):
        labels = labels_of(base.config, plan, description.outputs[0].dims[-1]).names
    memory = None
    if packaged.activations is not None:
        buffers = engine.max_batch_size * _largest_row(inputs, description.outputs, probes)
        memory = DeviceMemory(activations=packaged.activations, buffers=buffers)
    return BuiltModel(
        files=packaged.files,
        signature=Signature(
            inputs=[_input_spec(each) for each in inputs],
            outputs=description.outputs,
            max_batch_size=engine.max_batch_size,
            labels=labels,
        ),
        probes=probes,
        toolchain=description.libraries | packaged.toolchain,
        timings=packaged.timings,
        survival=patch.survival,
        device_memory=memory,
    )


def _largest_row(inputs: Sequence[Input], outputs: Sequence[TensorSpec], probes: Probes) -> int:
    """The bytes of one row's inputs and outputs, at the largest shapes that the engine takes."""
    total = sum(
        math.prod(each.shape(1, lambda axis: axis.largest))
        * np.dtype(NUMPY_TYPES[each.datatype]).itemsize
        for each in inputs
    )
    for output in outputs:
        answer = probes.requests[0].expected[output.name]
        # An output varies along the first input's axes, in their order: a length, or two sides.
        axes = (dim.largest for dim in inputs[0].dims if isinstance(dim, Axis))
        sizes = zip(output.dims, answer.shape[1:], strict=True)
        shape = [next(axes, size) if dim == -1 else size for dim, size in sizes]
        total += math.prod(shape) * answer.itemsize
    return total


def _input_spec(each: Input) -> TensorSpec:
    _, *dims = each.shape(1, lambda axis: -1)
    return TensorSpec(name=each.name, datatype=each.datatype, dims=dims)
