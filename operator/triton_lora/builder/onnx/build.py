"""From an export and an adapter to the files that Triton loads, and their probes. No torch."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from triton_lora.api.adapter import DeviceMemory
from triton_lora.api.recipe import Fit
from triton_lora.builder.factors.limits import SCALE
from triton_lora.builder.interface import Builder, BuildInputs, Built, Candidate
from triton_lora.builder.onnx.description import read_description
from triton_lora.builder.onnx.fit import check_fit
from triton_lora.builder.probes.samples import read_samples
from triton_lora.builder.sentences import trained_updates
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.definition import NUMPY_TYPES, Axis, Input
from triton_lora.identity.parts import is_packing
from triton_lora.identity.signature import Signature, TensorSpec
from triton_lora.lora.labels import labels_of
from triton_lora.lora.plan import MergePlan
from triton_lora.verification.probes import Probe, Probes, Tensors

if TYPE_CHECKING:
    from triton_lora.builder.factors.layout import Layout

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
        """Turns the files of an ONNX model into those that the backend loads."""
        raise NotImplementedError

    def check_fit(self, candidate: Candidate) -> tuple[Fit, list[str]]:
        self.require_precision(candidate.engine.precision, "The BaseModel's engine.precision")
        return check_fit(candidate)

    def read_samples(self, candidate: Candidate, fit: Fit, path: Path) -> list[Probe]:
        config, engine = fit.config_of(candidate.base.index.config), candidate.engine
        tensors = task_definition(fit.task).inputs(config, engine)
        samples = read_samples(path, tensors, engine.max_batch_size)
        if not candidate.scale_per_request:
            return samples
        rows = (len(each.inputs[tensors[0].name]) for each in samples)
        return [
            replace(each, inputs={**each.inputs, SCALE.name: np.ones((count, 1), np.float32)})
            for each, count in zip(samples, rows, strict=True)
        ]

    def build(self, inputs: BuildInputs, out: Path) -> Built:
        with ThreadPoolExecutor(1) as meanwhile:
            # onnx and onnxruntime take a fifth of an update's Job to import.
            meanwhile.submit(import_module, "triton_lora.builder.probes.probing")
            source = _Source(inputs, inputs.export())
        engine = inputs.recipe.engine
        if engine.precision != source.description.precision:
            raise ValueError("the settings must have the precision of the export")
        log.info("Building for %s in %s", engine.backend, engine.precision)
        if inputs.recipe.mode is None:
            return self._merge(source, out)
        return _pack(source, out) if is_packing(inputs.recipe) else self._share(source, out)

    def _merge(self, source: "_Source", out: Path) -> Built:
        # These load onnx and onnxruntime, which most inspect Jobs do without.
        from triton_lora.builder.onnx.patch import match_updates
        from triton_lora.builder.probes.probing import probe_merged

        plan, tensors, outputs = source.plan(), source.tensors, source.description.outputs
        patch = match_updates(source.export, source.description, plan)
        onnx = patch.write_model(out)
        # Before the engine, which takes minutes: this step can still refuse the adapter.
        probes = probe_merged(patch, tensors, source.max_batch_size, out)
        signature, answer = source.signature(plan, tensors, outputs), probes.requests[0].expected
        built = Built(onnx, signature, probes, survival=patch.survival)
        return self._packaged(built, source, tensors, outputs, answer, out)

    def _share(self, source: "_Source", out: Path) -> Built:
        """Builds the engine that runtime adapters share."""
        from triton_lora.builder.factors.engine import write_engine

        given = (source.layout(), source.tensors, source.max_batch_size)
        model = write_engine(source.export, source.description, *given, out)
        built = Built(model.files, model.signature, Probes([], {}))
        return self._packaged(built, source, model.inputs, model.outputs, model.answer, out)

    def _packaged(
        self,
        built: Built,
        source: "_Source",
        tensors: Sequence[Input],
        outputs: Sequence[TensorSpec],
        answer: Tensors,
        out: Path,
    ) -> Built:
        """Replaces the ONNX files by the backend's. `answer` is any that the model has given."""
        packaged, memory = self.package(built.files, tensors, source.inputs, out), None
        for path in set(built.files.values()) - set(packaged.files.values()):
            if path.parent == out:
                path.unlink()
        if packaged.activations is not None:
            buffers = _largest_request(tensors, outputs, answer, source.max_batch_size)
            memory = DeviceMemory(activations=packaged.activations, buffers=buffers)
        toolchain = source.description.libraries | packaged.toolchain
        return replace(built, files=packaged.files, toolchain=toolchain, device_memory=memory)


class _Source:
    """A build's inputs, with what its export says."""

    def __init__(self, inputs: BuildInputs, export: Path) -> None:
        self.inputs, self.export, self.description = inputs, export, read_description(export)
        engine, definition = inputs.recipe.engine, task_definition(self.description.fit.task)
        self.tensors = definition.inputs(self.description.config, engine)
        self.max_batch_size = engine.max_batch_size

    def plan(self) -> MergePlan:
        plan = self.inputs.plan()
        if modules := self.description.fit.sentence:
            plan = replace(plan, updates=[*plan.updates, *trained_updates(plan.folder, modules)])
        return plan

    def layout(self) -> "Layout":
        from triton_lora.builder.factors.layout import plan_layout

        base, engine = self.inputs.base.index, self.inputs.recipe.engine
        return plan_layout(self.export, self.description, base, engine)

    def signature(
        self, plan: MergePlan, tensors: Sequence[Input], outputs: list[TensorSpec]
    ) -> Signature:
        labels = None
        if self.description.fit.task.endswith("-classification"):
            labels = labels_of(self.inputs.base.index.config, plan, outputs[0].dims[-1]).names
        return Signature(
            inputs=[each.spec() for each in tensors],
            outputs=outputs,
            max_batch_size=self.max_batch_size,
            labels=labels,
        )


def _pack(source: _Source, out: Path) -> Built:
    from triton_lora.builder.factors.packing import pack

    plan, layout, recipe = source.plan(), source.layout(), source.inputs.recipe
    packed = pack(source.export, source.description, layout, source.tensors, plan, recipe, out)
    rows = source.max_batch_size if layout.mixes else 1
    buffers = rows * packed.row_bytes
    return Built(
        packed.files,
        source.signature(plan, packed.inputs, packed.outputs),
        packed.probes,
        source.description.libraries,
        # An arena that doubles to fit each larger batch ends with about three times the largest.
        device_memory=DeviceMemory(activations=2 * buffers if layout.mixes else 0, buffers=buffers),
        members=packed.members,
    )


def _largest_request(
    inputs: Sequence[Input], outputs: Sequence[TensorSpec], answer: Tensors, rows: int
) -> int:
    """Returns the bytes of the inputs and outputs, at the engine's largest shapes."""
    total = sum(
        math.prod(each.shape(rows, lambda axis: axis.largest))
        * np.dtype(NUMPY_TYPES[each.datatype]).itemsize
        for each in inputs
    )
    for output in outputs:
        # An output varies along the first input's axes, in their order: a length, or two sides.
        axes = (dim.largest for dim in inputs[0].dims if isinstance(dim, Axis))
        sizes = zip(output.dims, answer[output.name].shape[1:], strict=True)
        shape = [next(axes, size) if dim == -1 else size for dim, size in sizes]
        total += rows * math.prod(shape) * answer[output.name].itemsize
    return total
