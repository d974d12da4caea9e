"""Merges an adapter into an exported base, a block of rows at a time, and writes the ONNX model."""

import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
from onnx import TensorProto

from triton_lora.builder.detection import dropped_update, is_idle, missing_head
from triton_lora.builder.onnx.description import (
    MODEL_FILE,
    SKELETON_FILE,
    Description,
    Graph,
    aligned,
)
from triton_lora.errors import Refusal
from triton_lora.lora.formats.dtypes import encode
from triton_lora.lora.formats.tensors import StoredTensor
from triton_lora.lora.names import NameResolver
from triton_lora.lora.plan import MergePlan
from triton_lora.lora.precision.survival import Survival
from triton_lora.lora.updates import WeightUpdate

_SIDE_FILE = "adapter.data"
_WHOLE_FILE = "model.data"
ONNX_TYPES = {"F32": TensorProto.FLOAT, "F16": TensorProto.FLOAT16, "BF16": TensorProto.BFLOAT16}
# A replica downloads the side file and the base's whole data. Past this share of the base, one
# patched file is the smaller burden.
_LARGEST_SIDE_SHARE = 0.5


@dataclass(frozen=True)
class Patch:
    """An adapter's updates, each matched to a weight of an export."""

    export: Path
    description: Description
    updates: Mapping[str, WeightUpdate]
    survival: Survival = field(default_factory=Survival)
    """Of the updates in the served weights. Complete once the model is written."""

    def write_model(self, out: Path) -> dict[str, Path]:
        """Writes the merged model and returns its files. Unchanged ones stay in the export."""
        graph = self.description.served
        touched = sum(graph.weights[name].nbytes for name in self.updates)
        total = sum(weight.nbytes for weight in graph.weights.values())
        if touched > _LARGEST_SIDE_SHARE * total:
            weights = self._write_whole(graph, out / _WHOLE_FILE)
        else:
            weights = self.write_side(graph, out / _SIDE_FILE, self.survival)
        return write_model(onnx.load(self.export / SKELETON_FILE), weights, out)

    def write_side(
        self, graph: Graph, path: Path, survival: Survival | None = None
    ) -> dict[str, StoredTensor]:
        """Writes only the updated weights, and says where every weight of `graph` now is."""
        weights = graph.stored(self.export)
        offset = 0
        for name in self.updates:
            weights[name] = replace(weights[name], path=path, offset=offset)
            offset = aligned(offset + weights[name].nbytes)
        path.write_bytes(b"")
        self._merge_into(path, weights, survival or Survival())
        return weights

    def _write_whole(self, graph: Graph, path: Path) -> dict[str, StoredTensor]:
        weights = graph.replace(data=path.name).stored(path.parent)
        shutil.copyfile(self.export / graph.data, path)
        self._merge_into(path, weights, self.survival)
        return weights

    def _merge_into(
        self, path: Path, places: Mapping[str, StoredTensor], survival: Survival
    ) -> None:
        # Always from fp32, so that a half-precision weight is rounded once.
        base = self.description.reference.stored(self.export)
        with open(path, "r+b") as file:
            for name, update in self.updates.items():
                file.seek(places[name].offset)
                for block in survival.blocks(update, base[name].rows, places[name].dtype):
                    file.write(encode(block, places[name].dtype, update.name).data)


def write_model(
    model: onnx.ModelProto, weights: Mapping[str, StoredTensor], out: Path
) -> dict[str, Path]:
    """Writes a skeleton with each weight pointing into a data file. Returns the model's files."""
    for name, stored in weights.items():
        tensor = model.graph.initializer.add(name=name, dims=stored.shape, data_location="EXTERNAL")
        tensor.data_type = ONNX_TYPES[stored.dtype]
        place = {"location": stored.path.name, "offset": stored.offset, "length": stored.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
    (out / MODEL_FILE).write_bytes(model.SerializeToString())
    return {MODEL_FILE: out / MODEL_FILE} | {e.path.name: e.path for e in weights.values()}


def match_updates(
    export: Path, description: Description, plan: MergePlan, resizable: Collection[str] = ()
) -> Patch:
    """Pairs each update with its weight. Refuses a stray update, or a placeholder without one.

    The weights in `resizable` may get another number of rows.
    """
    weights = description.reference.weights
    resolver = NameResolver(weights, description.config)
    updates: dict[str, WeightUpdate] = {}
    for update in plan.updates:
        name = resolver.resolve(update.name)
        if name is None:
            if is_idle(update):
                continue
            raise dropped_update(update.name, description.fit.task)
        fixed = slice(1 if name in resizable else 0, None)
        if name in updates or update.shape[fixed] != weights[name].shape[fixed]:
            raise Refusal(
                "AdapterMismatch",
                f"The adapter's {update.name}, of shape {update.shape}, cannot take the place of "
                f"{name}, of shape {weights[name].shape}, in the {description.fit.task} model. "
                "Check the task and the base.",
            )
        updates[name] = update
    for name in description.placeholders:
        if name not in updates or not updates[name].replacement:
            raise missing_head(name, description.fit.task)
    return Patch(export, description, updates)
