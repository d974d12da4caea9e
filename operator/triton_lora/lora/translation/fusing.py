"""Splits, reorders and joins modules, for a trainer that fuses other layers than the base."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from triton_lora.errors import Refusal
from triton_lora.lora.adapter import AdaptedModule
from triton_lora.lora.deltas import Delta, LowRank, PickedRows
from triton_lora.lora.formats.dtypes import Floats
from triton_lora.lora.formats.tensors import StoredTensor, computed, concatenated
from triton_lora.lora.layouts.factors import corrupt
from triton_lora.lora.translation.target import Target

Runs = list[range]
"""Rows of a module's output, in the order in which the base has them."""


def split(module: AdaptedModule, paths: list[str], target: Target) -> list[AdaptedModule]:
    """Splits a fused module whose outputs are those of `paths`, one after another."""
    if len(paths) == 1:
        return [replace(module, path=paths[0])]
    pieces, start = [], 0
    for path, size in zip(paths, sizes_of(module, paths, target), strict=True):
        pieces.append(pick(module, path, [range(start, start + size)]))
        start += size
    return pieces


def rows_of(module: AdaptedModule, path: str, target: Target) -> int:
    if not (shape := target.shape_of(target.weight_of(replace(module, path=path)))):
        raise target.no_match(module.key)
    return shape[0]


def sizes_of(module: AdaptedModule, paths: list[str], target: Target) -> list[int]:
    """Returns the number of outputs of each path. Together they must be the module's outputs."""
    sizes = [rows_of(module, path, target) for path in paths]
    if module.delta.shape[:1] != (sum(sizes),):
        raise target.mismatch(
            f"{module.key} is for shape {list(module.delta.shape)}, and the base has {sum(sizes)} "
            f"outputs in {' and '.join(paths)}"
        )
    return sizes


def pick(module: AdaptedModule, path: str, runs: Runs) -> AdaptedModule:
    """Returns a module for `path` with only the outputs in `runs`."""
    total, count = module.delta.shape[0], sum(map(len, runs))

    def rows(tensor: StoredTensor) -> StoredTensor:
        if tensor.shape[:1] != (total,):
            raise corrupt(f"{tensor.name} does not have a row for each output of its module")
        shape = (count, *tensor.shape[1:])
        return computed(tensor, shape, lambda: tensor.read()[np.concatenate(runs)])

    delta: Delta = PickedRows(module.delta, tuple(runs))
    if (plain := _plain(module.delta)) is not None:
        delta = replace(plain, up=rows(plain.up))
    lengths = module.dora_scale
    if lengths and lengths.shape[:1] == (total,):
        lengths = rows(lengths)
    elif lengths and count != total:
        raise Refusal(
            "UnsupportedAdapter",
            f"{lengths.name} normalises the columns of a fused layer, which the base stores in "
            "parts. Train with wd_on_output, or merge with the tool that trained it.",
        )
    return replace(
        module,
        path=path,
        delta=delta,
        bias=module.bias and rows(module.bias),
        magnitude=module.magnitude and rows(module.magnitude),
        dora_scale=lengths,
    )


def join(
    pieces: Mapping[int, AdaptedModule], path: str, rows: int, target: Target
) -> AdaptedModule:
    """Joins modules into one with `rows` outputs. `pieces` is keyed by each one's first row."""
    starts = sorted(pieces)
    first, deltas = pieces[starts[0]], []
    for start, end in zip(starts, [*starts[1:], rows], strict=True):
        piece = pieces[start]
        delta = _plain(piece.delta)
        if not delta or piece.bias or piece.dora_scale or len(delta.shape) != 2:
            raise _cannot_join(piece, path, "it is not plain LoRA")
        if (piece.rank, piece.alpha) != (first.rank, first.alpha):
            raise _cannot_join(piece, path, "its parts differ in rank or alpha")
        if start + delta.shape[0] > end or delta.shape[1:] != first.delta.shape[1:]:
            raise target.mismatch(f"{piece.key} has a shape that is no part of the base's {path}")
        deltas.append(delta)

    def block_diagonal() -> Floats:
        up, column = np.zeros((rows, down.shape[0]), np.float32), 0
        for start, delta in zip(starts, deltas, strict=True):
            values = delta.up.read().reshape(-1, delta.rank)
            up[start : start + len(values), column : column + delta.rank] = values
            column += delta.rank
        return up

    down = concatenated([delta.down for delta in deltas], first.delta.shape[1])
    up = computed(deltas[0].up, (rows, down.shape[0]), block_diagonal)
    lengths = [each for start in starts if (each := pieces[start].magnitude)]
    if lengths and sum(math.prod(each.shape) for each in lengths) != rows:
        raise _cannot_join(first, path, "DoRA covers only some of its parts")
    magnitude = concatenated(lengths, 1) if lengths else None
    return replace(first, path=path, delta=LowRank(up, down), magnitude=magnitude)


def _plain(delta: Delta) -> LowRank | None:
    return delta if isinstance(delta, LowRank) and not (delta.transposed or delta.core) else None


def _cannot_join(piece: AdaptedModule, path: str, why: str) -> Refusal:
    return Refusal(
        "UnsupportedAdapter",
        f"{piece.key} is for a part of the base's fused {path}, and {why}. "
        "Merge it with the tool that trained it, and use the result as a base model.",
    )
