"""Chooses which files of a source to fetch, and gives each its stable name.

The digest covers exactly these, so a change here gives existing sources a new identity.
"""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path, PurePosixPath

from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import PIPELINE_INDEX
from triton_lora.lora.extra_files.sentence_modules import (
    MODULE_FILES,
    MODULES,
    SETTINGS,
    module_files,
    module_folders,
)
from triton_lora.lora.extra_files.side_files import inversions_above, side_files, twins_of
from triton_lora.lora.layouts.folders import (
    COMPONENT_WEIGHTS,
    EMBEDDING,
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    TRAINED_STATE,
    TWIN_ENDINGS,
    WEIGHTS_SUFFIXES,
    adapter_weights,
    is_clutter,
    is_weights,
    stem_of,
)
from triton_lora.lora.layouts.saves import choose_saves
from triton_lora.sources.engines import choose_engine
from triton_lora.sources.filetypes import file_type
from triton_lora.sources.origin import Kind, Transfer
from triton_lora.sources.tree import BASE_MARKS, BASE_WEIGHTS, Choice, Tree, outermost, some_of

SAMPLES = "samples"
_TOKENIZER_FILES = (
    "added_tokens.json",
    "bpe.codes",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
# config.json has the names of a new head's labels.
WITH_ADAPTER = (PEFT_CONFIG, "config.json", *_TOKENIZER_FILES)
_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "scheduler_config.json",
    *_TOKENIZER_FILES,
)
_ARCHIVE_SUFFIXES = (".zip", ".tar.gz", ".tgz", ".tar")
_PLAIN_NAME = re.compile(r"\w[\w.-]{0,200}", re.ASCII)


def stands_for_folder(name: str, kind: Kind) -> bool:
    """Whether a named file is PEFT's, which brings along the other files of its folder."""
    return kind == "adapter" and name in PEFT_WEIGHTS


def neighbours(name: str, kind: Kind) -> tuple[str, ...]:
    """Returns the files to request along with a named one, if its folder cannot be listed."""
    if stands_for_folder(name, kind):
        return (*WITH_ADAPTER, *TRAINED_STATE, MODULES, *SETTINGS, *twins_of(name))
    return tuple(twins_of(name)) if kind == "adapter" else ()


def module_neighbours(modules: Path, transfer: Transfer) -> list[str]:
    """Returns the files to request for a modules.json, if its folder cannot be listed."""
    folders = module_folders(modules, "CorruptSource")
    transfer.limits.check_files(len(folders), transfer.place)
    return [f"{folder}/{name}" for folder in folders for name in MODULE_FILES]


def sole_archive(names: Iterable[str], kind: Kind) -> str | None:
    """Returns a listing's only archive, unless some other file could be what is meant."""
    suffixes = (*_ARCHIVE_SUFFIXES, *{"base": [".engine"], "samples": [".json"]}.get(kind, []))
    found = [
        name
        for name in names
        if (name.endswith(suffixes) or is_weights(name.rpartition("/")[2])) and not is_clutter(name)
    ]
    return found[0] if len(found) == 1 and found[0].endswith(_ARCHIVE_SUFFIXES) else None


def choose(tree: Tree, named: str | None, kind: Kind) -> Choice:
    """Chooses the files to fetch. `named` is the file that the address names, if it names one.

    It downloads only indexes, and weight files whose name does not tell enough.
    """
    sizes = {n: size for n, size in sorted(tree.sizes.items()) if n == named or not is_clutter(n)}
    tree = Tree(sizes, tree.get, tree.place)
    if kind == "samples":
        files = [named] if named else list(tree.sizes)
        if len(files) != 1:
            raise Refusal(
                "SourceAmbiguous", f"{tree.place} has {some_of(files)}: name the samples' file."
            )
        return {SAMPLES: files[0]}
    if kind == "adapter":
        return _adapter(tree, named, is_named=True) if named else _find_adapter(tree)
    if named:
        raise Refusal(
            "SourceIncomplete",
            f"{tree.place} is a single file, but a base needs its config.json too: "
            "name the folder, or an archive of it.",
        )
    return choose_engine(tree) or _find_base(tree)


def named_by_content(files: Mapping[str, Path]) -> dict[str, Path]:
    """Corrects the stable name of an adapter's weights, which a listing can only guess."""
    names = dict(zip(("safetensors", "pickle"), PEFT_WEIGHTS, strict=True))
    renamed = {}
    for name, path in files.items():
        folder, slash, tail = name.rpartition("/")
        if tail in PEFT_WEIGHTS:
            tail = names.get(file_type(path), tail)
        renamed[folder + slash + tail] = path
    return renamed


def _model_folders(tree: Tree, kind: Kind) -> list[str]:
    """Returns the outermost folders that hold an adapter or a base."""
    folders = tree.folders_with(is_weights if kind == "adapter" else BASE_MARKS.__contains__)
    if not folders:
        wanted = "adapter weights" if kind == "adapter" else "config.json or model_index.json"
        raise Refusal(
            "SourceIncomplete",
            f"{tree.place} holds no {wanted} (it has {some_of(tree.sizes)}): "
            f"name the folder that the {kind} was saved to.",
        )
    return outermost(folders)


def _find_adapter(tree: Tree) -> Choice:
    saves = choose_saves(_model_folders(tree, "adapter"), partial(tree.ambiguous, "adapters"))
    choice: Choice = {}
    for folder, component in saves.items():
        inside = tree.within(folder)
        prefix = f"{component}/" if component else ""
        if below := [folder + name for name in COMPONENT_WEIGHTS if name in inside.sizes]:
            raise Refusal(
                "SourceAmbiguous",
                f"{tree.place} holds weights both in a component's folder ({below[0]!r}) and "
                "above it: give each component a folder of its own, such as unet/.",
            )
        weights = adapter_weights(name for name in inside.sizes if "/" not in name)
        if len(weights) > 1:
            raise tree.ambiguous("weights files", [folder + name for name in weights])
        files = _adapter(inside, weights[0])
        choice |= {prefix + stable: folder + name for stable, name in files.items()}
    if not any(map(EMBEDDING.search, choice)):
        first = PurePosixPath(next(iter(saves)))
        for above in (f"{each}/".removeprefix("./") for each in first.parents):
            if inversions := inversions_above(tree.within(above).sizes):
                return choice | {name: above + name for name in inversions}
    return choice


def _adapter(tree: Tree, weights: str, *, is_named: bool = False) -> Choice:
    stable = PEFT_WEIGHTS[weights.lower().endswith(WEIGHTS_SUFFIXES[1:])]
    choice = {name: name for name in WITH_ADAPTER if name in tree.sizes and name != weights}
    modules = _sentence_files(tree)
    folders = {name.partition("/")[0] for name in modules}
    # A twin is found by the adapter's name, so it is renamed with it.
    twins = {stem_of(weights) + ending: stem_of(stable) + ending for ending in TWIN_ENDINGS}
    for name in side_files(weights, tree.sizes, tree.get, is_named=is_named, modules=folders):
        choice[twins.get(name, name)] = name
    return choice | modules | {stable: weights}


def _sentence_files(tree: Tree) -> Choice:
    if MODULES not in tree.sizes:
        return {}
    folders = module_folders(tree.get(MODULES), "CorruptSource")
    own = [name for name in (MODULES, *SETTINGS) if name in tree.sizes]
    return {name: name for name in (*own, *module_files(folders, tree.sizes))}


def _find_base(tree: Tree) -> Choice:
    top, *others = _model_folders(tree, "base")
    if others:
        raise tree.ambiguous("bases", [top, *others])
    tree, folders = tree.within(top), [""]
    if PIPELINE_INDEX in tree.sizes:
        # A component is [library, class], or [null, null] where the pipeline does without it.
        index = tree.read_json(PIPELINE_INDEX).items()
        used = (key for key, value in index if isinstance(value, list) and any(value))
        folders = [f"{key}/" for key in used if _PLAIN_NAME.fullmatch(key)]
        wanted = [PIPELINE_INDEX]
    else:
        # An adapter's weights are evidence that the base holds it already. Its config stays
        # behind, or transformers would apply the adapter.
        wanted = [name for name in PEFT_WEIGHTS if name in tree.sizes][:1]
    weights: Choice = {}
    for folder in folders:
        wanted += [folder + name for name in _MODEL_FILES if folder + name in tree.sizes]
        weights |= _base_weights(tree, folder)
    if not weights:
        raise Refusal(
            "SourceIncomplete",
            f"{tree.place} holds no PyTorch weights such as model.safetensors "
            f"(it has {some_of(tree.sizes)}): name a folder that save_pretrained wrote.",
        )
    choice = {name: name for name in wanted} | weights | _sentence_files(tree)
    return {stable: top + name for stable, name in choice.items()}


def _base_weights(tree: Tree, folder: str) -> Choice:
    for stable, whole, index in BASE_WEIGHTS:
        if folder + whole in tree.sizes:
            return {folder + stable: folder + whole}
        if folder + index in tree.sizes:
            # Not renamed: the index holds the names of its shards.
            return {folder + name: folder + name for name in (index, *_shards(tree, folder, index))}
    return {}


def _shards(tree: Tree, folder: str, index: str) -> set[str]:
    place = f"{folder}{index} in {tree.place}"
    weight_map = tree.read_json(folder + index).get("weight_map")
    shards = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
    if not shards or not all(_PLAIN_NAME.fullmatch(s) and is_weights(s) for s in shards):
        raise Refusal(
            "CorruptSource",
            f"{place} does not map tensors to weights files beside it: save the model again.",
        )
    if missing := [shard for shard in shards if folder + shard not in tree.sizes]:
        raise Refusal(
            "SourceIncomplete", f"{place} needs {some_of(missing)}: upload the missing shards."
        )
    return shards
