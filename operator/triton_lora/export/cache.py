"""Keeps exports on the local disk, as the store does in a cluster."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from triton_lora.api.recipe import Recipe
from triton_lora.builder.onnx.description import read_description
from triton_lora.errors import Refusal
from triton_lora.identity.keys import export_key


def cached_export(base_folder: Path, recipe: Recipe, report: Callable[[str], None]) -> Path:
    """Returns the export that the recipe needs. Only a miss imports torch."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "triton-lora")
    folder = cache / "exports" / export_key(recipe)
    if _is_usable(folder):
        report(f"Using the base's export in {folder}")
        return folder

    report(f"Exporting the base to {folder}. Further adapters of it skip this step")
    from triton_lora.builder.onnx.export import export_base

    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
        fresh = Path(scratch, "export")
        export_base(base_folder, recipe.fit, recipe.engine, fresh)
        # Another build may have made it meanwhile, and be reading it.
        if not _is_usable(folder):
            shutil.rmtree(folder, ignore_errors=True)
            fresh.rename(folder)
    return folder


def _is_usable(folder: Path) -> bool:
    try:
        read_description(folder)
    except Refusal:
        return False
    return True
