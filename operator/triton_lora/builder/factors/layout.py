"""Which layers of an export take factors, where those lie in the input, and what the head is.

The engine and every adapter work this out for themselves, from the export and the settings.
"""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import onnx

from triton_lora.api.recipe import ALL_MODULES, EngineSettings
from triton_lora.builder.detection import part_of
from triton_lora.builder.factors.graphs import Cut, computed_from, cut_before, find_products
from triton_lora.builder.factors.limits import FACTORS, support_of
from triton_lora.builder.onnx.description import Description
from triton_lora.builder.sentences import ATTRIBUTE
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.definition import Axis, Input
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.names import NameResolver

# Triton batches only requests of equal shape. So all ranks up to this one are padded to it.
_COMMON_RANK = 16
# Tensor cores multiply in steps of 8.
_RANK_STEP = 8


@dataclass(frozen=True)
class Layout:
    """The input is [rows, width, rank]. Each layer has its left factor, then its right one."""

    layers: dict[str, tuple[int, int]]
    """The rows and columns of each weight that takes factors. A kernel counts as columns."""
    candidates: list[str]
    """The weights of all linear and convolution layers, whether they take factors or not."""
    head: frozenset[str]
    """The weights that each adapter holds itself, with all that runs after them."""
    cut: Cut
    """Of the reference graph."""
    by_row: bool
    """Whether each layer's input has the rows of the batch. DeBERTa's positions have none."""
    mixes: bool
    """Whether each row has its own factors, so that one batch can mix adapters."""
    max_rank: int
    is_half: bool

    @cached_property
    def input(self) -> Input:
        rank = Axis("rank", 1, min(_COMMON_RANK, self.max_rank), self.max_rank, (1, 1), 1)
        width = sum(map(sum, self.layers.values()))
        # Also for bf16, which onnxruntime cannot supply. Packing keeps the values in range.
        datatype: Literal["FP16", "FP32"] = "FP16" if self.is_half else "FP32"
        return Input(FACTORS, datatype, (width, rank), is_shared=not self.mixes)

    def padded(self, rank: int) -> int:
        if self.mixes:
            return min(max(_COMMON_RANK, 1 << (rank - 1).bit_length()), self.max_rank)
        return min(math.ceil(rank / _RANK_STEP) * _RANK_STEP, self.max_rank)


def plan_layout(
    export: Path, description: Description, base: BaseIndex, engine: EngineSettings
) -> Layout:
    graph = onnx.load(export / description.reference.file).graph
    weights, task = description.reference.weights, task_definition(description.fit.task)
    head = {name for name in weights if name.startswith(f"{ATTRIBUTE}.")}
    head.update(description.placeholders)
    if task.head in ("classifier", "question-answering head"):
        head.update(n for n in weights if part_of(n, base) or n.startswith("head."))
    cut = cut_before(graph, head, weights)
    layers = (name for name, each in weights.items() if name in cut.trunk and len(each.shape) > 1)
    products = find_products(graph, layers)
    chosen = _chosen(list(products), task.usual_modules, description, base, engine)
    requested = (each.name for each in graph.input if each.name not in weights)
    with_rows = computed_from(graph, requested, by_shape=False)
    by_row = all(each.node.input[0] in with_rows for name in chosen for each in products[name])
    shapes = {name: weights[name].shape for name in chosen}
    return Layout(
        layers={name: (shape[0], math.prod(shape[1:])) for name, shape in shapes.items()},
        candidates=list(products),
        head=frozenset(head),
        cut=cut,
        by_row=by_row,
        mixes=by_row and task.mixes_adapters,
        max_rank=support_of(engine).max_rank,
        is_half=description.precision != "fp32",
    )


def _chosen(
    names: list[str], usual: str, description: Description, base: BaseIndex, engine: EngineSettings
) -> list[str]:
    targets = support_of(engine).target_modules
    if targets is None or ALL_MODULES in targets:
        found = [name for name in names if targets or re.search(usual, name)] or names
        if not found:
            raise _invalid("The base has no linear or convolution layer. Use mode: Merged")
        return found
    # A checkpoint may have older names than transformers gives its modules.
    resolver, found = NameResolver(names, description.config), []
    spellings = {n: resolver.resolve(n) for n in (*base.tensors, *names) if n.endswith(".weight")}
    everywhere = (*spellings, *description.reference.weights)
    for target in targets:
        ending = f".{target}.weight"
        if not any(f".{name}".endswith(ending) for name in everywhere):
            raise _invalid(
                f"engine.lora.targetModules has {target}, and no layer of the base has such a "
                f"name. Choose from {', '.join(module_names(names))}"
            )
        found += [own for n, own in spellings.items() if own and f".{n}".endswith(ending)]
    if not found:
        raise _invalid("engine.lora.targetModules names no linear or convolution layer. Add one")
    return [name for name in names if name in set(found)]


def hidden_name(number: int) -> str:
    """Names a tensor that the engine passes to an adapter's head."""
    return f"hidden_{number}"


def module_names(weights: list[str]) -> list[str]:
    """Returns the ends of their names, as `targetModules` takes them: `to_q`, `to_out.0`."""
    ends = (re.search(r"[^.]+(\.[0-9]+)*$", name.removesuffix(".weight")) for name in weights)
    return sorted({end[0] for end in ends if end})


def _invalid(message: str) -> Refusal:
    return Refusal("InvalidEngineSettings", f"{message}.")
