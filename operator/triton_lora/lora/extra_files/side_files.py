"""Chooses and reads an adapter's side files: those with trained weights that its own file lacks.

Jobs fetch these, and local commands read these, so a source's digest covers the choice. All other
files are a trainer's state, data, another save of the adapter, or a whole model.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from triton_lora.errors import Refusal
from triton_lora.lora.adapter import Adapter, Part, WholeTensor, add_new_tokens, check_values
from triton_lora.lora.extra_files.sentence_modules import MODULES, module_folders
from triton_lora.lora.formats.files import open_weights
from triton_lora.lora.formats.tensors import StoredTensor
from triton_lora.lora.layouts.embeddings import Embedding, read_inversion
from triton_lora.lora.layouts.folders import (
    EMBEDDING,
    TEXT_ENCODER_ENDING,
    TWIN_ENDINGS,
    USUAL_WEIGHTS,
    WHOLE_MODEL,
    is_clutter,
    is_weights,
    run_of,
    stem_of,
)
from triton_lora.lora.layouts.keys import Key, parse_key

Entries = list[tuple[Key, StoredTensor]]

# Other checkpoints, logs, and the state of accelerate, DeepSpeed, FSDP, kohya and torchtune.
_TRAINERS_FOLDER = re.compile(
    r"(tmp-)?(checkpoints?|ckpts?|epoch|(global_)?step|iter)([-_]?[0-9]+|[-_].*)?|.*[-_]state"
    r"|(pytorch_model_fsdp|optimizer)(_[0-9]+)?|runs|logs?|wandb|eval"
)
# We cannot read these formats. They mostly hold labels or predictions, so only a name that suggests
# a head is refused.
_FOREIGN_HEAD = re.compile(
    r".*(head|classifier|projector|weights).*\.(pkl|pickle|joblib|npy|npz|h5|msgpack)"
)
_TRAINING_DATA = re.compile(
    r"(.*[-_])?((class|sample|loss|pos)_weights?|labels?|pred(iction)?s|logits|losses|metrics"
    r"|results|report|history)"
)
# A file that has one of a model's inputs is a data set, or samples for verification.
_INPUT = re.compile(r"(.*\.)?(input_ids|attention_mask|pixel_values|encoder_hidden_states)")
_EARLIER_INVERSION = re.compile(
    r"(learned_embeds(?:_2)?|.*_emb)(?:-steps-|_checkpoint_)[0-9]+\.\w+"
)
_IN_A_LAYER = re.compile(r"\.[0-9]+\.")
# Beyond this, a file that is named like a whole model is not downloaded to see if it is one.
_LARGEST_HEAD_BYTES = 1 << 30
# One attention layer has four.
_FEWEST_MATRICES = 4
# TRL and LLaMA-Factory call it v_head, and OpenRLHF value_head.
_VALUE_HEAD = re.compile(r"(v|value|reward)_head\.")
# Buffers that a state dict has, and that training does not change.
_NOT_LEARNT = (".num_batches_tracked", ".position_ids", ".inv_freq")
_MERGED_WEIGHTS = "model.safetensors"
_MOVE_IT = "If it was not trained with this adapter, move it out of the folder."


def side_files(
    weights: str,
    sizes: Mapping[str, int],
    get: Callable[[str], Path],
    *,
    is_named: bool = False,
    modules: Collection[str] = (),
) -> list[str]:
    """Returns the side files of `weights`, among the files of its folder in `sizes`.

    `modules` are sentence-transformers' folders. `is_named` says that the user named this file, so
    other adapters in the folder are ignored.
    """
    twins = [name for name in twins_of(weights) if name in sizes]
    passed_over = {*modules, *(head for head, tail in map(_split, sizes) if tail in USUAL_WEIGHTS)}
    names = [
        name
        for name in sorted(sizes)
        if name not in (weights, *twins)
        and not ("/" in name and (is_named or _split(name)[0] in passed_over))
        and _may_hold_weights(name, weights, sizes)
    ]
    adapter = (_entries(get(weights)) or []) if names else []
    found = []
    for name in names:
        folder, file = _split(name)
        side = _entries(get(name))
        if side is None:
            if not (WHOLE_MODEL.fullmatch(file) or stem_of(file) == stem_of(weights)):
                found.append(name)
        elif _is_another_adapter(side, adapter):
            if not (is_named or folder):
                found.append(name)
        elif _has_more_tensors(side, adapter) and not _is_whole_model(name, side, adapter):
            found.append(name)
    return twins + found


def twins_of(weights: str) -> list[str]:
    """Returns the names of the files that belong to an adapter by name, in any folder."""
    return [name for ending in TWIN_ENDINGS if (name := stem_of(weights) + ending) != weights]


def inversions_above(names: Collection[str]) -> list[str]:
    """Returns the textual inversions among the files of a parent folder of the adapter."""
    files = dict.fromkeys((name for name in names if "/" not in name), 0)
    found = (name for name in sorted(files) if EMBEDDING.search(name) and not is_weights(name))
    return [name for name in found if _may_hold_weights(name, "", files)]


def _is_another_adapter(side: Entries, adapter: Entries) -> bool:
    """Whether a side file adapts other layers. The same save in another format does not."""
    if not (sizes := _factor_sizes(side)):
        return False
    ours, theirs = _components(adapter), _components(side)
    return sizes != _factor_sizes(adapter) or bool(ours and theirs - ours)


def _entries_of(tensors: Mapping[str, StoredTensor]) -> Entries:
    return [(parse_key(name, from_peft=True), tensor) for name, tensor in tensors.items()]


def _is_factor(key: Key) -> bool:
    return key.role is not None or key.flat or "lora" in key.path.lower()


def _may_hold_weights(name: str, weights: str, sizes: Mapping[str, int]) -> bool:
    """Whether a file must be opened, because its name and size do not rule out trained weights."""
    folder, file = _split(name)
    if "/" in folder or _TRAINERS_FOLDER.fullmatch(folder):
        return False
    if not (is_weights(file) or EMBEDDING.search(file) or _FOREIGN_HEAD.fullmatch(file)):
        return False
    if _TRAINING_DATA.fullmatch(stem_of(file)):
        return False
    if whole := WHOLE_MODEL.fullmatch(file):
        return not whole["shard"] and sizes[name] <= _LARGEST_HEAD_BYTES
    if earlier := _EARLIER_INVERSION.fullmatch(file):
        return not any(other.rpartition(".")[0] == earlier[1] for other in sizes)
    if stem_of(name) == stem_of(weights):
        return weights not in USUAL_WEIGHTS
    # Skip an earlier save of the run, and the twin of another file: that file is checked instead.
    is_twin = file.endswith(TWIN_ENDINGS) and not file.endswith("_emb.safetensors")
    return run_of(name) != run_of(weights) and not (is_twin and f"{stem_of(name)}.pt" in sizes)


def _entries(path: Path) -> Entries | None:
    """Returns a file's tensors: empty if it has no weights, and None if it cannot be read."""
    try:
        tensors = open_weights(path, "CorruptAdapter").tensors
    except Refusal:
        # Imported here because zipfile and pickletools would slow down every other merge.
        from triton_lora.lora.formats.torch_file import has_no_arrays

        return [] if has_no_arrays(path) else None
    return [] if any(map(_INPUT.fullmatch, tensors)) else _entries_of(tensors)


def _factor_sizes(entries: Entries) -> Counter[int]:
    """Counts the factors by longest axis, which does not depend on names, transposes or rank."""
    factors = (tensor for key, tensor in entries if _is_factor(key) and len(tensor.shape) > 1)
    return Counter(max(tensor.shape) for tensor in factors)


def _components(entries: Entries) -> set[str]:
    # kohya calls every denoiser a UNet.
    return {key.component.replace("transformer", "unet") for key, _ in entries if key.component}


def _has_more_tensors(side: Entries, adapter: Entries) -> bool:
    """Whether a side file has whole tensors, apart from those of another save of the adapter."""
    paths = {key.path for key, _ in side if not _is_factor(key)}
    return bool(paths - {key.path for key, _ in adapter} if _factor_sizes(side) else paths)


def _is_whole_model(name: str, side: Entries, adapter: Entries) -> bool:
    """Whether a side file is a whole model, which has all adapted layers' weights and more."""
    matrices = {key.path for key, tensor in side if len(tensor.shape) > 1 and not _is_factor(key)}
    adapted = {f"{k.path}.weight" for k, _ in adapter if k.role and _IN_A_LAYER.search(k.path)}
    if held := adapted & matrices:
        return held == adapted and len(matrices) > len(adapted)
    # It may have another library's names, or be another component of a pipeline.
    folder, file = _split(name)
    fewest = max(_FEWEST_MATRICES, 0 if folder else len(adapted))
    return bool(WHOLE_MODEL.fullmatch(file)) and len(matrices) >= fewest


def _split(name: str) -> tuple[str, str]:
    folder, _, file = name.rpartition("/")
    return folder, file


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
        entries = _entries_of(tensors)
        if _is_another_adapter(
            entries, _entries_of(open_weights(weights, "CorruptAdapter").tensors)
        ):
            raise Refusal(
                "AmbiguousAdapter",
                f"{name} beside {weights.name} is a LoRA for other layers. Name the file that you "
                "mean, or save all parts of the adapter in one file.",
            )
        whole = [(key, tensor) for key, tensor in entries if not _is_factor(key)]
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
        if weights.name in (stem_of(other.name) + TEXT_ENCODER_ENDING for other in adapter.files):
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
