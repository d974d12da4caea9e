"""Adds to an adapter what was trained with it and saved in other files, or refuses those files."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from triton_lora.errors import Refusal
from triton_lora.lora.adapter import Adapter, Part, WholeTensor, add_new_tokens, check_values
from triton_lora.lora.beside.sentence_modules import MODULES, module_folders
from triton_lora.lora.beside.side_files import (
    entries_of,
    inversions_above,
    is_another_adapter,
    is_factor,
    side_files,
    twins_of,
)
from triton_lora.lora.formats.files import open_weights
from triton_lora.lora.formats.tensors import StoredTensor
from triton_lora.lora.layouts.embeddings import Embedding, read_inversion
from triton_lora.lora.layouts.file_names import EMBEDDING, TEXT_ENCODER_ENDING, is_clutter, stem_of
from triton_lora.lora.layouts.keys import Key

# TRL and LLaMA-Factory call it v_head, and OpenRLHF value_head.
_VALUE_HEAD = re.compile(r"(v|value|reward)_head\.")
# Buffers that a state dict has, and that training does not change.
_NOT_LEARNT = (".num_batches_tracked", ".position_ids", ".inv_freq")
_MERGED_WEIGHTS = "model.safetensors"
_MOVE_IT = "If it was not trained with this adapter, move it out of the folder."


def with_side_weights(adapter: Adapter, path: Path, skip: Collection[str]) -> Adapter:
    """Returns the adapter at `path` with the weights of its side files added."""
    parts = {part.component: part for part in adapter.parts}
    notes, kept = list(adapter.notes), []
    inversions: dict[str, list[Embedding]] = defaultdict(list)
    for weights, name, file in _find_side_files(adapter, path, skip):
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
        count = 0
        for key, tensor in (entry for entry in whole if entry not in heads):
            owner = key.component or _component_of(weights, adapter)
            if owner not in skip and not key.path.endswith(_NOT_LEARNT):
                count += _add_tensor(parts.get(owner), key, tensor)
        if count:
            notes.append(f"Took {count} trained tensors from {name}.")
    for component, embeddings in inversions.items():
        if component in skip:
            notes.append(f"Skipped the textual inversion for {component}.")
        else:
            part = parts.setdefault(component, Part(component, None, "diffusers"))
            notes.append(add_new_tokens(part, embeddings))
    return replace(adapter, parts=list(parts.values()), notes=notes, kept_files=kept)


def _find_side_files(
    adapter: Adapter, path: Path, skip: Collection[str]
) -> Iterator[tuple[Path, str, Path]]:
    """Yields each side file as (the adapter's file, the name relative to that, the path)."""
    has_inversion = False
    for weights in adapter.files:
        folder = weights.parent
        if any(
            weights.name == stem_of(other.name) + TEXT_ENCODER_ENDING for other in adapter.files
        ):
            continue
        if folder.name in skip and folder != path and weights != path:
            continue
        files = {name: folder / name for name in twins_of(weights.name) if (folder / name).exists()}
        files |= _listing(folder, weights != path) if adapter.owns_folder else {}
        modules = module_folders(files[MODULES], "CorruptAdapter") if MODULES in files else []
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
    """Reads a side file. Each tensor's name includes the file's, for messages."""
    try:
        tensors = open_weights(file, "CorruptAdapter").tensors
    except Refusal as refusal:
        raise Refusal(
            refusal.reason,
            f"{name} beside the adapter may hold trained weights. {refusal.message} {_MOVE_IT}",
        ) from refusal
    return {key: replace(tensor, name=f"{key} in {name}") for key, tensor in tensors.items()}


def _component_of(weights: Path, adapter: Adapter) -> str | None:
    components = [part.component for part in adapter.parts]
    if weights.parent.name in components:
        return weights.parent.name
    return components[0] if len(components) == 1 else None


def _add_tensor(part: Part | None, key: Key, tensor: StoredTensor) -> bool:
    """Adds a whole tensor to the part. Returns False if the part has it already."""
    if part is None:
        raise Refusal(
            "UnsupportedAdapter",
            f"{tensor.name} belongs to no component that the adapter changes. {_MOVE_IT}",
        )
    check_values(tensor, _MOVE_IT)
    known = next((whole.tensor for whole in part.whole_tensors if whole.name == key.path), None)
    if known is None:
        part.whole_tensors.append(WholeTensor(key.path, tensor, key.saved_module))
    elif not known.has_values_of(tensor):
        raise Refusal(
            "AmbiguousAdapter",
            f"{known.name} and {tensor.name} are for the same place, and differ. "
            "Keep only the files of one save in the folder.",
        )
    return known is None
