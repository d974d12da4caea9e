"""Adds one model to a local Triton repository, whole or not at all."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from triton_lora.errors import Refusal


@contextmanager
def new_model(repository: Path, name: str, *, replace: bool) -> Iterator[Path]:
    """Gives an empty folder, which becomes the model if the block succeeds."""
    target = repository / name
    _require_free(target, replace)
    created = [folder for folder in (repository, *repository.parents) if not folder.exists()]
    try:
        repository.mkdir(parents=True, exist_ok=True)
        # Inside the repository, so that the last step is a rename within one file system.
        with TemporaryDirectory(dir=repository, prefix=f".{name}-") as scratch:
            model = Path(scratch, "new")
            model.mkdir()
            yield model
            _require_free(target, replace)
            with suppress(FileNotFoundError):
                target.rename(Path(scratch, "old"))
            model.rename(target)
    except BaseException:
        for folder in created:
            with suppress(OSError):
                folder.rmdir()
        raise


def gather(files: Mapping[str, Path], version: Path) -> None:
    """Copies in the files that lie elsewhere. onnxruntime refuses links."""
    for name, path in files.items():
        if path != version / name:
            shutil.copyfile(path, version / name)


def _require_free(target: Path, replace: bool) -> None:
    if target.exists() and not replace:
        raise Refusal(
            "ModelExists", f"{target} already exists. Choose another name, or pass --force."
        )
