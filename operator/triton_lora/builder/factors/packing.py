"""Packs an adapter into its own small models: one that supplies its factors, and its head."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx

from triton_lora.api.recipe import ALL_MODULES, Recipe
from triton_lora.builder.factors.graphs import with_updates
from triton_lora.builder.factors.layout import Layout, module_names
from triton_lora.builder.factors.limits import SCALE, low_rank_of, needs_merging, support_of
from triton_lora.builder.factors.members import write_factors, write_head
from triton_lora.builder.onnx.description import ROUNDING_FILE, Description
from triton_lora.builder.onnx.evaluation import mapped
from triton_lora.builder.onnx.patch import match_updates
from triton_lora.builder.probes.probing import Subject, make_probes
from triton_lora.builder.tasks.definition import Input
from triton_lora.errors import Refusal
from triton_lora.identity.names import Member
from triton_lora.identity.signature import Signature, TensorSpec
from triton_lora.lora.formats.dtypes import Floats
from triton_lora.lora.formats.tensors import StoredTensor
from triton_lora.lora.plan import MergePlan
from triton_lora.lora.updates import WeightUpdate
from triton_lora.verification.probes import Probes

Factors = dict[str, tuple[Floats, Floats]]


class Packed(NamedTuple):
    files: dict[str, Path]
    members: dict[Member, Signature]
    inputs: Sequence[Input]
    outputs: list[TensorSpec]
    probes: Probes
    row_bytes: int
    """The size of the factors that go to the engine for one row, or for a whole batch."""


def pack(
    export: Path,
    description: Description,
    layout: Layout,
    tensors: Sequence[Input],
    plan: MergePlan,
    recipe: Recipe,
    out: Path,
) -> Packed:
    stored = description.reference.stored(export)
    labels = plan.config_changes.get("num_labels")
    # One export serves every number of labels, since only the head knows that number.
    resizable = layout.head if labels and recipe.fit.task.endswith("-classification") else ()
    updates = match_updates(export, description, plan, resizable).updates
    factors = _factors(updates, stored, layout, recipe)
    head = {
        name: _merged(updates[name], each) if name in updates else each.read()
        for name, each in stored.items()
        if name in layout.cut.head
    }
    if recipe.scale_per_request:
        _require_scalable(updates, layout)
        tensors = [*tensors, SCALE]
    if labels and resizable:
        outputs = [each.replace(dims=[*each.dims[:-1], labels]) for each in description.outputs]
        description = description.replace(outputs=outputs)
    files, supplier, row_bytes = write_factors(factors, layout, tensors, out / "factors")
    members: dict[Member, Signature] = {"factors": supplier}
    if layout.cut.outputs:
        more, members["head"] = write_head(export, description, layout, head, tensors, out / "head")
        files += more
    with TemporaryDirectory(dir=out) as scratch:
        subject = _subject(export, description, factors, head, recipe, Path(scratch))
        probes = make_probes(subject, tensors, recipe.engine.max_batch_size)
    named = {path.relative_to(out).as_posix(): path for path in files}
    return Packed(named, members, tensors, description.outputs, probes, row_bytes)


def _merged(update: WeightUpdate, base: StoredTensor) -> Floats:
    return np.concatenate(list(update.blocks(base.rows))).reshape(update.shape)


def _factors(
    updates: Mapping[str, WeightUpdate],
    stored: Mapping[str, StoredTensor],
    layout: Layout,
    recipe: Recipe,
) -> Factors:
    """Returns the factors for the engine's layers, and refuses any other change to the engine."""
    factors = {}
    for name, update in updates.items():
        if name not in layout.cut.trunk:
            continue
        # PEFT often saves tensors that it has not trained.
        if update.replacement and not update.replacement.has_values_of(stored[name]):
            raise needs_merging(f"The adapter replaces {name} with a trained copy")
        if delta := low_rank_of(update, recipe.engine):
            if name not in layout.candidates:
                raise needs_merging(f"{name} is no plain linear or convolution layer")
            factors[name] = delta.factors(update.scale)
    if outside := [name for name in factors if name not in layout.layers]:
        now = support_of(recipe.engine).target_modules or module_names(list(layout.layers))
        wanted = ", ".join(sorted({*now, *module_names(outside)}))
        raise needs_merging(
            f"The adapter changes {outside[0].removesuffix('.weight')}, for which the engine takes "
            "no factors",
            f"Set the BaseModel's engine.lora.targetModules (--lora-module) to [{ALL_MODULES}] or "
            f"to [{wanted}]",
        )
    return factors


def _require_scalable(updates: Mapping[str, WeightUpdate], layout: Layout) -> None:
    merged = [name for name, each in updates.items() if each.delta and name in layout.cut.head]
    if merged or not layout.by_row:
        cause = "this model's layers do not keep the rows of a batch apart"
        if merged:
            cause = f"the adapter's update of {merged[0]} is merged into its head"
        raise Refusal(
            "InvalidOptions",
            f"The strength cannot be chosen for each request, since {cause}. Remove "
            "scalePerRequest, and set scale.",
        )


def _subject(
    export: Path,
    description: Description,
    factors: Factors,
    head: Mapping[str, Floats],
    recipe: Recipe,
    scratch: Path,
) -> Subject:
    """Returns the export's graphs with the adapter merged in, as the judge of the engine."""
    graphs = []
    for name in (description.reference.file, ROUNDING_FILE):
        model = onnx.load(export / name)
        # The number of labels may differ from the export's.
        for each in (*(e for e in model.graph.input if e.name in head), *model.graph.output):
            each.type.tensor_type.ClearField("shape")
        graphs.append(scratch / name)
        scale = SCALE.name if recipe.scale_per_request else None
        graphs[-1].write_bytes(with_updates(model, factors, scale))
    bare = mapped(description.reference.stored(export))
    replaced = {name: each for name, each in head.items() if not np.array_equal(each, bare[name])}
    bare |= {n: np.zeros_like(each) for n, each in head.items() if each.shape != bare[n].shape}
    added: dict[str, Floats] = {}
    for name, (left, right) in factors.items():
        added |= {f"{name}:left": left, f"{name}:right": np.ascontiguousarray(right)}
    unchanged = bare | {name: np.zeros_like(each) for name, each in added.items()}
    return Subject(description, graphs[0], graphs[1], bare | replaced | added, unchanged, replaced)
