"""Finds the adapter among whatever else a trainer or an archive left in a folder."""

import re
from pathlib import Path
from typing import NamedTuple, get_args

from triton_lora.api.recipe import Component
from triton_lora.errors import Refusal
from triton_lora.lora.layouts.file_names import (
    CHECKPOINT_FOLDER,
    PEFT_WEIGHTS,
    USUAL_WEIGHTS,
    WEIGHTS_SUFFIXES,
    adapter_weights,
)

PEFT_CONFIG = "adapter_config.json"

_CHECKPOINT = re.compile(CHECKPOINT_FOLDER)
_MAX_DEPTH = 4


class AdapterFile(NamedTuple):
    weights: Path
    component: str | None = None
    """Set where each component has a PEFT folder of its own."""


def find_adapter(path: Path) -> list[AdapterFile]:
    if not path.exists():
        raise Refusal("AdapterNotFound", f"{path} does not exist. Name a file or a folder.")
    if not path.is_dir() and path.name != PEFT_CONFIG:
        return [AdapterFile(path)]
    if found := _search(path if path.is_dir() else path.parent, _MAX_DEPTH):
        return found
    raise Refusal(
        "AdapterNotFound",
        f"The adapter's folder has no weights. It needs {USUAL_WEIGHTS[0]}, {USUAL_WEIGHTS[2]}, "
        f"or one file that ends in {', '.join(WEIGHTS_SUFFIXES)}.",
    )


def _search(folder: Path, depth: int) -> list[AdapterFile]:
    # Hidden files and __MACOSX hold what macOS adds to an archive, under the weights' own names.
    # Only root may list the lost+found of an ext4 volume.
    skipped = (".", "__MACOSX", "lost+found")
    try:
        entries = sorted(p for p in folder.iterdir() if not p.name.startswith(skipped))
    except OSError as error:
        raise Refusal(
            "AdapterNotFound", f"{folder} cannot be listed ({error.strerror}). Give read access."
        ) from error
    if weights := _weights_among(entries):
        for component in get_args(Component):
            if any((folder / component / name).exists() for name in PEFT_WEIGHTS):
                raise Refusal(
                    "AmbiguousAdapter",
                    f"The folder holds {weights.name}, and more weights in {component}/. "
                    "Give each component a folder of its own, such as unet/.",
                )
        return [AdapterFile(weights)]
    subfolders = [entry for entry in entries if entry.is_dir()] if depth else []
    steps = {int(m[1]): p for p in subfolders if (m := _CHECKPOINT.fullmatch(p.name))}
    found = {p.name: _search(p, depth - 1) for p in subfolders if p not in steps.values()}
    found = {name: files for name, files in found.items() if files}
    if found and set(found) <= set(get_args(Component)):
        return [AdapterFile(file.weights, name) for name, files in found.items() for file in files]
    if len(found) > 1:
        raise _several(list(found))
    if found:
        return found.popitem()[1]
    # A run that was killed leaves a last checkpoint without weights.
    newest_first = (_search(steps[step], depth - 1) for step in sorted(steps, reverse=True))
    return next(filter(None, newest_first), [])


def _weights_among(entries: list[Path]) -> Path | None:
    files = {entry.name: entry for entry in entries if not entry.is_dir()}
    found = adapter_weights(files)
    if len(found) > 1:
        raise _several(found)
    return files[found[0]] if found else None


def _several(names: list[str]) -> Refusal:
    listed = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
    return Refusal(
        "AmbiguousAdapter", f"The folder holds several adapters: {listed}. Name one of them."
    )
