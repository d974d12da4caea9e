"""The files with which sentence-transformers turns a model's hidden states into an embedding.

A source's digest covers the files chosen here.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path

from triton_lora.errors import Refusal

MODULES = "modules.json"
SETTINGS = ("config_sentence_transformers.json", "sentence_bert_config.json")

# In the order in which sentence-transformers looks for them.
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
MODULE_FILES = ("config.json", *MODULE_WEIGHTS)
"""A module's usual files, to request by name if its folder cannot be listed."""
_CONFIG = re.compile(r"(\w+_)?config\.json")
_FOLDER = re.compile(r"\w[\w.-]{0,200}", re.ASCII)
# A module takes about 130 bytes.
_MAX_BYTES = 1 << 20


def module_folders(modules: Path, reason: str) -> list[str]:
    """Returns the subfolders that a modules.json names. A bad file is refused with `reason`."""
    with modules.open("rb") as file:
        data = file.read(_MAX_BYTES)
    try:
        paths = [module["path"] for module in json.loads(data)]
        folders = [path.removeprefix("./").rstrip("/") for path in paths if path != "."]
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        folders = None
    if folders is None or not all(map(_FOLDER.fullmatch, filter(None, folders))):
        raise Refusal(
            reason,
            f"{MODULES} is not a list of modules in folders beside it. "
            "Restore it as sentence-transformers saved it.",
        )
    return list(filter(None, folders))


def module_files(folders: Collection[str], names: Collection[str]) -> list[str]:
    """Picks each module's config and weights from `names`. A Router nests its modules."""
    files = []
    for name in sorted(name for name in names if name.partition("/")[0] in folders):
        folder, _, file = name.rpartition("/")
        weights = next((each for each in MODULE_WEIGHTS if f"{folder}/{each}" in names), None)
        if file == weights or _CONFIG.fullmatch(file):
            files.append(name)
    return files


def trained_modules(folder: Path) -> list[str]:
    """Returns the weight files of the modules in an adapter's folder."""
    return [name for name in files_of(folder, "CorruptAdapter") if name.endswith(MODULE_WEIGHTS)]


def files_of(folder: Path, reason: str) -> list[str]:
    """Returns modules.json and its modules' files, or nothing if there is no modules.json."""
    if not (folder / MODULES).is_file():
        return []
    folders = module_folders(folder / MODULES, reason)
    paths = (path for name in folders for path in (folder / name).rglob("*") if path.is_file())
    return [MODULES, *module_files(folders, {p.relative_to(folder).as_posix() for p in paths})]


def files_from_base(adapter: Path, base: Path) -> list[str]:
    """Returns the base's files for the modules that the adapter lists but does not include."""
    if not (own := files_of(adapter, "CorruptAdapter")):
        return []
    listed = module_folders(adapter / MODULES, "CorruptAdapter")
    in_base = files_of(base, "CorruptBase")
    from_base = []
    for module in listed:
        files = [name for name in own if name.startswith(f"{module}/")]
        if not _is_complete(module, files):
            more = [name for name in in_base if name.startswith(f"{module}/") and name not in files]
            if any(name.endswith(MODULE_WEIGHTS) for name in files):
                more = [name for name in more if not name.endswith(MODULE_WEIGHTS)]
            if not _is_complete(module, files + more):
                raise Refusal(
                    "CorruptAdapter",
                    f"{MODULES} names the module {module}, whose files neither the adapter nor "
                    "the base has. Use all that sentence-transformers saved.",
                )
            from_base += more
    return from_base


def _is_complete(module: str, files: list[str]) -> bool:
    if module.endswith(("Dense", "LayerNorm")):
        return f"{module}/config.json" in files and any(
            name.endswith(MODULE_WEIGHTS) for name in files
        )
    # Normalize has no settings, and neither Git nor a bucket keeps an empty folder.
    return bool(files) or module.endswith("Normalize")
