"""Adds to an adapter what was trained with it and saved in other files, or refuses those files."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from triton_lora.errors import Refusal
from triton_lora.lora.adapter import Adapter, Part, WholeTensor
from triton_lora.lora.beside import sentence_modules
from triton_lora.lora.beside.inversions import read_inversion
from triton_lora.lora.beside.side_files import (
    entries_of,
    inversions_above,
    is_another_adapter,
    is_factor,
    is_text_encoders_part,
    side_files,
    twins_of,
)
from triton_lora.lora.formats.dtypes import FLOAT_TYPES
from triton_lora.lora.formats.files import open_weights
from triton_lora.lora.formats.tensors import StoredTensor, row_ranges
from triton_lora.lora.layouts.embeddings import TOKEN_EMBEDDING, Embedding, new_rows
from triton_lora.lora.layouts.file_names import EMBEDDING, is_clutter
from triton_lora.lora.layouts.keys import Key

# TRL and LLaMA-Factory call it v_head, and OpenRLHF value_head.
_VALUE_HEAD = re.compile(r"(v|value|reward)_head\.")
# Buffers that a state dict has, and that training does not change.
_NOT_LEARNT = (".num_batches_tracked", ".position_ids", ".inv_freq")
_MERGED_WEIGHTS = "model.safetensors"
_WAY_OUT = "If it was not trained with this adapter, move it out of the folder."


def with_side_weights(
    adapter: Adapter, path: Path, skip: Collection[str]
) -> tuple[Adapter, list[Path]]:
    """The adapter at `path` with its side files, and the files that have no place in any base."""
    parts = {part.component: part for part in adapter.parts}
    notes, kept = list(adapter.notes), []
    inversions: dict[str, list[Embedding]] = defaultdict(list)
    for weights, name, file in _files_beside(adapter, path, skip):
        tensors = _read(name, file)
        if found := read_inversion(name, tensors):
            for component, embeddings in found.items():
                inversions[component] += embeddings
            continue
        entries = entries_of(tensors)
        if is_another_adapter(entries, entries_of(open_weights(weights, "CorruptAdapter").tensors)):
            raise Refusal(
                "AmbiguousAdapter",
                f"{name} beside {weights.name} is a LoRA for other layers. Name the file that you "
                "mean, or save all parts of the adapter in one file.",
            )
        whole = [(key, tensor) for key, tensor in entries if not is_factor(key)]
        heads = [entry for entry in whole if _VALUE_HEAD.match(entry[0].path)]
        if heads and file.name == _MERGED_WEIGHTS:
            raise Refusal(
                "AmbiguousAdapter",
                f"{name} beside the adapter has a value head, and the merged weights take that "
                "name. Rename it to value_head.safetensors.",
            )
        if heads:
            kept.append(file)
            notes.append(
                f"{name} has a value head, which is no part of the base. It is kept apart."
            )
        before = sum(len(part.whole_tensors) for part in parts.values())
        for key, tensor in (entry for entry in whole if entry not in heads):
            owner = key.component or _component_of(weights, adapter)
            if owner not in skip and not key.path.endswith(_NOT_LEARNT):
                parts[owner] = _with_tensor(_part(parts, owner, tensor), key, tensor)
        if count := sum(len(part.whole_tensors) for part in parts.values()) - before:
            notes.append(f"Took {count} trained tensors from {name}.")
    for component, embeddings in inversions.items():
        if component in skip:
            notes.append(f"Skipped the textual inversion for {component}.")
        else:
            parts[component] = part = _with_tokens(parts.get(component), component, embeddings)
            notes.append(
                f"The adapter adds these tokens to {component}: {' '.join(part.new_tokens)}."
            )
    return replace(adapter, parts=list(parts.values()), notes=notes), kept


def _files_beside(
    adapter: Adapter, path: Path, skip: Collection[str]
) -> Iterator[tuple[Path, str, Path]]:
    """Each with the adapter's file that it lies beside, and its name from there."""
    has_inversion = False
    for weights in adapter.files:
        folder = weights.parent
        if any(is_text_encoders_part(weights.name, other.name) for other in adapter.files):
            continue
        if folder.name in skip and folder != path and weights != path:
            continue
        files = {name: folder / name for name in twins_of(weights.name) if (folder / name).exists()}
        files |= _listing(folder, weights != path) if adapter.owns_folder else {}
        modules = []
        if sentence_modules.MODULES in files:
            modules = sentence_modules.module_folders(
                files[sentence_modules.MODULES], "CorruptAdapter"
            )
        sizes = {name: file.stat().st_size if file.exists() else 0 for name, file in files.items()}
        for name in side_files(
            weights.name, sizes, folder.joinpath, is_named=weights == path, modules=modules
        ):
            if files[name] not in adapter.files:
                has_inversion |= bool(EMBEDDING.search(name))
                yield weights, name, files[name]
    if not has_inversion and path.is_dir():
        first = adapter.files[0]
        above = (folder for folder in first.parent.parents if folder.is_relative_to(path))
        for folder in above:
            if names := inversions_above(_listing(folder, False)):
                yield from ((first, name, folder / name) for name in names)
                return


def _listing(folder: Path, with_subfolders: bool) -> dict[str, Path]:
    # glob passes over a folder that cannot be listed, such as lost+found.
    paths = [*folder.glob("*"), *(folder.glob("*/*") if with_subfolders else ())]
    files = {path.relative_to(folder).as_posix(): path for path in paths if not os.path.isdir(path)}
    return {name: path for name, path in files.items() if not is_clutter(name)}


def _read(name: str, file: Path) -> dict[str, StoredTensor]:
    """The tensors carry their file's name, so that every refusal of one names it."""
    try:
        tensors = open_weights(file, "CorruptAdapter").tensors
    except Refusal as refusal:
        raise Refusal(
            refusal.reason,
            f"{name} beside the adapter may hold trained weights. {refusal.message} {_WAY_OUT}",
        ) from refusal
    return {key: replace(tensor, name=f"{key} in {name}") for key, tensor in tensors.items()}


def _component_of(weights: Path, adapter: Adapter) -> str | None:
    components = [part.component for part in adapter.parts]
    if weights.parent.name in components:
        return weights.parent.name
    return components[0] if len(components) == 1 else None


def _part(parts: dict[str | None, Part], component: str | None, tensor: StoredTensor) -> Part:
    if component not in parts:
        raise Refusal(
            "UnsupportedAdapter",
            f"{tensor.name} belongs to no component that the adapter changes. {_WAY_OUT}",
        )
    return parts[component]


def _with_tensor(part: Part, key: Key, tensor: StoredTensor) -> Part:
    _require_finite(tensor)
    for whole in part.whole_tensors:
        if whole.name == key.path:
            if _are_equal(whole.tensor, tensor):
                return part
            raise Refusal(
                "AmbiguousAdapter",
                f"{whole.tensor.name} and {tensor.name} are for the same place, and differ. "
                "Keep only the files of one save in the folder.",
            )
    added = WholeTensor(key.path, tensor, key.saved_module)
    return replace(part, whole_tensors=[*part.whole_tensors, added])


def _with_tokens(part: Part | None, component: str, embeddings: list[Embedding]) -> Part:
    part = part or Part(component, None, "diffusers")
    for each in embeddings:
        _require_finite(each.rows)
    tokens, rows = new_rows(embeddings, component)
    if part.token_rows:
        # diffusers' scripts can save the same rows both ways.
        if part.new_tokens and _are_equal(part.token_rows[TOKEN_EMBEDDING], rows):
            return part
        raise Refusal(
            "AmbiguousAdapter",
            f"The adapter has trained tokens of its own, and {rows.name} has others. {_WAY_OUT}",
        )
    return replace(part, new_tokens=tokens, token_rows={TOKEN_EMBEDDING: rows})


def _are_equal(one: StoredTensor, other: StoredTensor) -> bool:
    return one.shape == other.shape and all(
        np.array_equal(one.rows(*rows), other.rows(*rows)) for rows in row_ranges(one.shape)
    )


def _require_finite(tensor: StoredTensor) -> None:
    if tensor.dtype not in FLOAT_TYPES:
        raise Refusal(
            "UnsupportedAdapter",
            f"{tensor.name} is stored as {tensor.dtype}, so it is not a weight. {_WAY_OUT}",
        )
    if 0 in tensor.shape:
        raise Refusal(
            "CorruptAdapter",
            f"{tensor.name} is empty. With DeepSpeed ZeRO-3 or FSDP, gather it before saving it.",
        )
    if not all(np.isfinite(tensor.rows(*rows)).all() for rows in row_ranges(tensor.shape)):
        raise Refusal(
            "CorruptAdapter",
            f"{tensor.name} holds NaN or infinity, so training diverged. Use an earlier save.",
        )
