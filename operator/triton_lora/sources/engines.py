"""Finds a TensorRT-LLM engine and its tokenizer in a listing, by content and not by folder names.

The digest covers exactly the files chosen here.
"""

import filecmp
import os
import re
from collections.abc import Collection

from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import PIPELINE_INDEX
from triton_lora.sources.origin import Content
from triton_lora.sources.tree import BASE_MARKS, Choice, Tree, is_model, outermost

# The same names as in an artifact, so that one can refer to these files.
_FOLDER = "engine"
_TOKENIZER = "tokenizer.json"
_ENGINE_FILE = re.compile(r"rank[0-9]+(\.engine|_managed_weights\.safetensors)")
# These say which tokens end an answer.
_WITH_TOKENIZER = ("config.json", "generation_config.json", "tokenizer_config.json")
# Each costs a download, and no real repository has more.
_MOST_CANDIDATES = 16


def choose_engine(tree: Tree) -> Choice:
    """Returns the engine's files, or nothing. A model with an engine in a subfolder is a model."""
    tops = outermost(tree.folders_with(BASE_MARKS.__contains__))
    if len(tops) == 1 and is_model(tree.sizes, tops[0]):
        return {}
    configured = tree.folders_with("config.json".__eq__)
    weightless = [folder for folder in configured if not is_model(tree.sizes, folder)]
    with_engine = set(tree.folders_with(lambda name: name.endswith(".engine")))
    built = [folder for folder in configured if folder in with_engine]
    candidates = (built or weightless)[:_MOST_CANDIDATES]
    engines = [each for each in candidates if _has_build_config(tree, each, is_built=bool(built))]
    if len(engines) > 1:
        raise tree.ambiguous("engines", engines)
    if not engines and _is_repository(tree.sizes) and weightless == configured:
        raise Refusal(
            "SourceIncomplete",
            f"{tree.place} is a Triton repository that holds no TensorRT-LLM engine: name the "
            "folder of its gpt_model_path, or the Hugging Face model.",
        )
    return _engine_files(tree, engines[0]) if engines else {}


def _has_build_config(tree: Tree, folder: str, *, is_built: bool) -> bool:
    try:
        config = tree.read_json(f"{folder}config.json")
    except Refusal as refusal:
        # Without an engine next to it, a damaged config may belong to anything.
        if is_built or refusal.reason != "CorruptSource":
            raise
        return False
    return "build_config" in config or "builder_config" in config


def _engine_files(tree: Tree, folder: str) -> Choice:
    own = ["config.json", *filter(_ENGINE_FILE.fullmatch, tree.within(folder).sizes)]
    choice = {f"{_FOLDER}/{name}": folder + name for name in own}
    if (home := _tokenizer_folder(tree, folder)) is not None:
        for name in (_TOKENIZER, *_WITH_TOKENIZER):
            if home + name in tree.sizes and home + name not in choice.values():
                choice[name] = home + name
    return choice


def _is_repository(names: Collection[str]) -> bool:
    return any(os.path.basename(name) == "config.pbtxt" for name in names)


def content_of(names: Collection[str], choice: Collection[str]) -> Content:
    """Returns what a base's source holds, given the stable names chosen from it."""
    if f"{_FOLDER}/config.json" not in choice or PIPELINE_INDEX in choice:
        return "model"
    return "repository" if _is_repository(names) else "engine"


def _tokenizer_folder(tree: Tree, engine: str) -> str | None:
    """Returns the nearest tokenizer's folder. NVIDIA's repositories often have equal copies."""
    # trtllm-build copies the adapters of --lora_dir into lora/, and they are not the base's.
    found = [
        name
        for name in sorted(tree.sizes)
        if os.path.basename(name) == _TOKENIZER and not name.startswith(f"{engine}lora/")
    ]
    if engine + _TOKENIZER in found:
        return engine
    if not found:
        return None
    shared = {name: len(os.path.commonpath([engine, name])) for name in found}
    most = max(shared.values())
    first, *others = (name for name in found if shared[name] == most)
    for number, other in enumerate(others):
        is_comparable = tree.sizes[other] == tree.sizes[first] and number < _MOST_CANDIDATES
        if not (is_comparable and filecmp.cmp(tree.get(first), tree.get(other), shallow=False)):
            raise Refusal(
                "SourceAmbiguous",
                f"{tree.place} holds several tokenizers ({first[-120:]!r}, {other[-120:]!r}): "
                f"put the engine's own {_TOKENIZER} beside it.",
            )
    return first.removesuffix(_TOKENIZER)
