"""Chooses among the folders that a trainer saved weights to, for Jobs and local commands alike.

A folder's name is empty for the top, and otherwise ends in a slash. A source's digest covers the
choice, so a change to it gives existing sources a new identity.
"""

import re
from collections.abc import Callable
from typing import get_args

from triton_lora.api.recipe import Component
from triton_lora.errors import Refusal

CHECKPOINT_FOLDER = r"(?:checkpoint|epoch|step)[-_](?P<step>[0-9]{1,18})"
_CHECKPOINT = re.compile(rf"(?P<run>(.*/)?){CHECKPOINT_FOLDER}/")


def choose_saves(
    folders: list[str], ambiguous: Callable[[list[str]], Refusal]
) -> dict[str, str | None]:
    """Maps the folders of the one adapter to their components, if each has a folder of its own."""
    newest = _newest(folders)
    if components := _components(newest):
        return dict(zip(newest, components, strict=True))
    if len(newest) > 1:
        raise ambiguous(newest)
    return dict.fromkeys(newest)


def _newest(folders: list[str]) -> list[str]:
    """Keeps each training run's final save, or else its last checkpoint."""
    saves = {folder: match for folder in folders if (match := _CHECKPOINT.match(folder))}
    finished = [folder for folder in folders if folder not in saves]
    last: dict[str, int] = {}
    for save in saves.values():
        last[save["run"]] = max(int(save["step"]), last.get(save["run"], 0))
    return finished + [
        folder
        for folder, save in saves.items()
        if int(save["step"]) == last[save["run"]]
        and not any(other.startswith(save["run"]) for other in finished)
    ]


def _components(folders: list[str]) -> list[str]:
    """Returns the first name in which the paths differ, if each is a different component's."""
    paths = [folder.removesuffix("/").split("/") for folder in folders]
    levels = [list(level) for level in zip(*paths, strict=False)]
    # For a single folder, its own name counts.
    names = next((level for level in levels if len(set(level)) > 1), levels[-1] if levels else [])
    return names if len(set(names) & set(get_args(Component))) == len(names) else []
