"""Finds a TensorRT-LLM engine and its tokenizer in a listing, by content and not by folder names.

The digest covers exactly the files chosen here.
"""

import filecmp
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from triton_lora.errors import Refusal

Content = Literal["model", "engine", "repository"]

# The same names as in an artifact, so that one can refer to these files.
_FOLDER = "engine"
_TOKENIZER = "tokenizer.json"
_ENGINE_FILE = re.compile(r"rank[0-9]+(\.engine|_managed_weights\.safetensors)")
# These say which tokens end an answer.
_BESIDE_TOKENIZER = ("config.json", "generation_config.json", "tokenizer_config.json")
# Each costs a download, and no real repository has more.
_MOST_CANDIDATES = 16


def engine_folders(
    names: Collection[str], weightless: list[str], read: Callable[[str], dict[str, Any]]
) -> list[str]:
    """`weightless` are the folders with a config.json and no weights that transformers loads."""
    built = {_folder_of(name) for name in names if name.endswith(".engine")}
    built &= {_folder_of(name) for name in names if os.path.basename(name) == "config.json"}
    found = []
    for folder in (sorted(built) or weightless)[:_MOST_CANDIDATES]:
        try:
            config = read(f"{folder}config.json")
        except Refusal as refusal:
            if built or refusal.reason != "CorruptSource":
                raise
        else:
            if "build_config" in config or "builder_config" in config:
                found.append(folder)
    return found


def engine_files(
    sizes: Mapping[str, int], folder: str, get: Callable[[str], Path], place: str
) -> dict[str, str]:
    inside = (name.removeprefix(folder) for name in sizes if name.startswith(folder))
    own = ["config.json", *filter(_ENGINE_FILE.fullmatch, inside)]
    choice = {f"{_FOLDER}/{name}": folder + name for name in own}
    if (home := _tokenizer_folder(sizes, folder, get, place)) is not None:
        for name in (_TOKENIZER, *_BESIDE_TOKENIZER):
            if home + name in sizes and home + name not in choice.values():
                choice[name] = home + name
    return choice


def is_repository(names: Collection[str]) -> bool:
    return any(os.path.basename(name) == "config.pbtxt" for name in names)


def content_of(names: Collection[str], choice: Collection[str]) -> Content:
    """What a base's listing holds, given the stable names that were chosen from it."""
    if f"{_FOLDER}/config.json" not in choice or "model_index.json" in choice:
        return "model"
    return "repository" if is_repository(names) else "engine"


def _tokenizer_folder(
    sizes: Mapping[str, int], engine: str, get: Callable[[str], Path], place: str
) -> str | None:
    """The nearest. NVIDIA's preprocessing and postprocessing often have a copy each."""
    # trtllm-build copies the adapters of --lora_dir into lora/, and they are not the base's.
    found = [
        name
        for name in sorted(sizes)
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
        is_comparable = sizes[other] == sizes[first] and number < _MOST_CANDIDATES
        if not (is_comparable and filecmp.cmp(get(first), get(other), shallow=False)):
            raise Refusal(
                "SourceAmbiguous",
                f"{place} holds several tokenizers ({first[-120:]!r}, {other[-120:]!r}): "
                f"put the engine's own {_TOKENIZER} beside it.",
            )
    return _folder_of(first)


def _folder_of(name: str) -> str:
    head, slash, _ = name.rpartition("/")
    return head + slash
