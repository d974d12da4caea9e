"""From an export and an adapter to the files that Triton loads, and their probes. No torch."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from triton_lora.api.adapter import DeviceMemory
from triton_lora.api.recipe import Fit
from triton_lora.builder.interface import Builder, BuildInputs, Built, Candidate
from triton_lora.builder.onnx.description import read_description
from triton_lora.builder.onnx.fit import check_fit
from triton_lora.builder.onnx.patch import match_updates
from triton_lora.builder.probes.samples import read_samples
from triton_lora.builder.sentences import trained_updates
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.definition import NUMPY_TYPES, Axis, Input
from triton_lora.identity.signature import Signature, TensorSpec
from triton_lora.lora.labels import labels_of
from triton_lora.lora.plan import plan_merge
from triton_lora.verification.probes import Probe, Probes

log = logging.getLogger(__name__)


class Packaged(NamedTuple):
    files: dict[str, Path]
    toolchain: dict[str, str]
    activations: int | None = None
    """The bytes of GPU memory that each instance reserves, if the backend reports them."""


class GraphBuilder(Builder):
    """The steps that all backends share which start from the ONNX export."""

    def package(
        self, onnx: dict[str, Path], tensors: Sequence[Input], inputs: BuildInputs, out: Path
    ) -> Packaged:
        """Turns the files of the merged ONNX model into those that the backend loads."""
        raise NotImplementedError

    def check_fit(self, candidate: Candidate) -> tuple[Fit, list[str]]:
        self.require_precision(candidate.engine.precision, "The BaseModel's engine.precision")
        return check_fit(candidate)

    def read_samples(self, candidate: Candidate, fit: Fit, path: Path) -> list[Probe]:
        config, engine = fit.config_of(candidate.base.index.config), candidate.engine
        return read_samples(
            path, task_definition(fit.task).inputs(config, engine), engine.max_batch_size
        )

    def build(self, inputs: BuildInputs, out: Path) -> Built:
        # It loads onnx and onnxruntime, which the inspect Job does without.
        from triton_lora.builder.probes.probing import make_probes

        export, engine, base = inputs.export(), inputs.recipe.engine, inputs.base.index
        description = read_description(export)
        if engine.precision != description.precision:
            raise ValueError("the settings must have the precision of the export")
        tensors = task_definition(description.fit.task).inputs(description.config, engine)
        plan = plan_merge(inputs.adapter(), base, inputs.recipe.options)
        if modules := description.fit.sentence:
            plan = replace(plan, updates=[*plan.updates, *trained_updates(plan.folder, modules)])
        log.info("Building for %s in %s", engine.backend, engine.precision)
        patch = match_updates(export, description, plan)
        onnx = patch.write_model(out)
        # Before the engine, which takes minutes: this step can still refuse the adapter.
        probes = make_probes(patch, tensors, engine.max_batch_size, out)
        packaged = self.package(onnx, tensors, inputs, out)
        for path in set(onnx.values()) - set(packaged.files.values()):
            if path.parent == out:
                path.unlink()
        labels = memory = None
        if description.fit.task.endswith("-classification"):
            labels = labels_of(base.config, plan, description.outputs[0].dims[-1]).names
        if packaged.activations is not None:
            buffers = engine.max_batch_size * _largest_row(tensors, description.outputs, probes)
            memory = DeviceMemory(activations=packaged.activations, buffers=buffers)
        signature = Signature(
            inputs=[_input_spec(each) for each in tensors],
            outputs=description.outputs,
            max_batch_size=engine.max_batch_size,
            labels=labels,
        )
        toolchain = description.libraries | packaged.toolchain
        return Built(
            packaged.files,
            signature,
            probes,
            toolchain,
            survival=patch.survival,
            device_memory=memory,
        )


def _largest_row(inputs: Sequence[Input], outputs: Sequence[TensorSpec], probes: Probes) -> int:
    """Returns the bytes of one row's inputs and outputs, at the engine's largest shapes."""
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
