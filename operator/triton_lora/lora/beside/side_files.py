"""Chooses an adapter's side files: those with trained weights that its own file lacks.

Jobs fetch these, and local commands read these, so a source's digest covers the answer. All other
files are a trainer's state, data, another save of the adapter, or a whole model.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from triton_lora.errors import Refusal
from triton_lora.lora.formats.files import open_weights
from triton_lora.lora.formats.tensors import StoredTensor
from triton_lora.lora.layouts.file_names import (
    EMBEDDING,
    TWIN_ENDINGS,
    USUAL_WEIGHTS,
    WHOLE_MODEL,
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
        elif is_another_adapter(side, adapter):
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


def is_another_adapter(side: Entries, adapter: Entries) -> bool:
    """Whether a side file adapts other layers. The same save in another format does not."""
    if not (sizes := _factor_sizes(side)):
        return False
    ours, theirs = _components(adapter), _components(side)
    return sizes != _factor_sizes(adapter) or bool(ours and theirs - ours)


def entries_of(tensors: Mapping[str, StoredTensor]) -> Entries:
    return [(parse_key(name, from_peft=True), tensor) for name, tensor in tensors.items()]


def is_factor(key: Key) -> bool:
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
    return [] if any(map(_INPUT.fullmatch, tensors)) else entries_of(tensors)


def _factor_sizes(entries: Entries) -> Counter[int]:
    """Counts the factors by longest axis, which does not depend on names, transposes or rank."""
    factors = (tensor for key, tensor in entries if is_factor(key) and len(tensor.shape) > 1)
    return Counter(max(tensor.shape) for tensor in factors)


def _components(entries: Entries) -> set[str]:
    # kohya calls every denoiser a UNet.
    return {key.component.replace("transformer", "unet") for key, _ in entries if key.component}


def _has_more_tensors(side: Entries, adapter: Entries) -> bool:
    """Whether a side file has whole tensors, apart from those of another save of the adapter."""
    paths = {key.path for key, _ in side if not is_factor(key)}
    return bool(paths - {key.path for key, _ in adapter} if _factor_sizes(side) else paths)


def _is_whole_model(name: str, side: Entries, adapter: Entries) -> bool:
    """Whether a side file is a whole model, which has all adapted layers' weights and more."""
    matrices = {key.path for key, tensor in side if len(tensor.shape) > 1 and not is_factor(key)}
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
