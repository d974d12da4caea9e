"""Adds models to a local Triton repository, whole or not at all."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from triton_lora.errors import Refusal

SCRATCH_PREFIX = ".partial-"


@contextmanager
def new_entries(
    repository: Path, *, last: str, retired: Callable[[], Iterable[str]] = tuple
) -> Iterator[Path]:
    """Gives an empty folder. If the block succeeds, what is in it moves into the repository.

    `last` is the entry that needs the others. `retired` then names entries to remove.
    """
    created = [folder for folder in (repository, *repository.parents) if not folder.exists()]
    try:
        repository.mkdir(parents=True, exist_ok=True)
        # Inside the repository, so that the last steps are renames within one file system.
        with TemporaryDirectory(dir=repository, prefix=SCRATCH_PREFIX) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            old.mkdir()
            yield new
            coming = sorted((entry.name for entry in new.iterdir()), key=last.__eq__)
            moves = [(repository / name, old / name) for name in {*coming, *retired()}]
            _move_all([*moves, *((new / name, repository / name) for name in coming)])
    except BaseException:
        for folder in created:
            with suppress(OSError):
                folder.rmdir()
        raise


def gather(files: Mapping[str, Path], version: Path, movable: Path) -> None:
    """Moves in the files under `movable`, and copies the others: onnxruntime refuses links."""
    for name, path in files.items():
        (version / name).parent.mkdir(parents=True, exist_ok=True)
        if path.is_relative_to(movable) and not path.is_symlink():
            path.rename(version / name)
        else:
            shutil.copyfile(path, version / name)


def require_free(target: Path, replace: bool) -> None:
    if target.exists() and not replace:
        raise Refusal(
            "ModelExists", f"{target} already exists. Choose another name, or pass --force."
        )


def _move_all(moves: Iterable[tuple[Path, Path]]) -> None:
    with ExitStack() as undo:
        for source, target in moves:
            with suppress(FileNotFoundError):
                source.rename(target)
                undo.callback(target.rename, source)
        undo.pop_all()
