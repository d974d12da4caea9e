"""Sources for commands on the user's own machine: their files, their logins, their terminal."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from triton_lora.api.addresses import Address, parse_address
from triton_lora.errors import Refusal
from triton_lora.sources.access import Access
from triton_lora.sources.digest import digest_files, digest_folder
from triton_lora.sources.engines import Content, content_of
from triton_lora.sources.fetching import Fetched, arrange, gather
from triton_lora.sources.filetypes import ARCHIVES, file_type
from triton_lora.sources.folders import list_path, unreadable
from triton_lora.sources.limits import LIMITS, Kind
from triton_lora.sources.logins import own_access
from triton_lora.sources.origin import Transfer
from triton_lora.sources.selection import (
    choose,
    choose_engine,
    is_model,
    named_by_content,
    sole_archive,
)


@contextmanager
def local_copy(text: str, *, kind: Kind) -> Iterator[Fetched]:
    """A plain file or folder is used where it is. Anything else lasts as long as the context.

    So does the folder of links that gives a local engine's files their stable names.
    """
    # An unset variable in a script must not stand for the current folder.
    if not text:
        raise Refusal("InvalidOptions", f"The {kind} is empty. Name a file, folder or address.")
    source = parse_address(text) if "://" in text else _home_expanded(text)
    if isinstance(source, Path) and _is_plain(source, kind):
        path = source
        if kind == "base" and (engine := _engine_in(path)):
            with _linked(engine[0]) as links:
                yield Fetched(links, text, lambda: digest_folder(links), engine[1])
            return
        yield Fetched(path, text, lambda: _digest_in_place(path, kind))
        return
    with tempfile.TemporaryDirectory(prefix="triton-lora-") as scratch:
        folder = Path(scratch, kind)
        with _progress_bar(f"Fetching the {kind}") as show:
            access = own_access(source) if isinstance(source, Address) else Access()
            transfer = Transfer(
                str(source), kind, access, Path(scratch), interactive=True, on_progress=show
            )
            files, pinned = gather(source, transfer)
        arrange(files, folder)
        resolved, content = pinned or str(source), transfer.content
        yield Fetched(folder, resolved, lambda: digest_folder(folder), content)


def _home_expanded(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:  # there is no such user
        return Path(text)


def _is_plain(path: Path, kind: Kind) -> bool:
    try:
        if not path.is_dir():
            return file_type(path) not in ARCHIVES
        # The top alone settles it for nearly every folder, however much lies below.
        return not (
            sole_archive(os.listdir(path), kind)
            and sole_archive(list_path(path, kind, LIMITS[kind], str(path))[0], kind)
        )
    except OSError as error:
        raise unreadable(error, str(path)) from error


def _engine_in(path: Path) -> tuple[dict[str, Path], Content] | None:
    """An engine's files by their stable names."""
    try:
        if not path.is_dir() or is_model(os.listdir(path)):
            return None
        files, _ = list_path(path, "base", LIMITS["base"], str(path))
        sizes = {name: file.stat().st_size for name, file in files.items() if file.is_file()}
        choice = choose_engine(sizes, files.__getitem__, str(path))
    except OSError as error:
        raise unreadable(error, error.filename or str(path)) from error
    chosen = {stable: files[name] for stable, name in choice.items()}
    return (chosen, content_of(sizes, choice)) if choice else None


@contextmanager
def _linked(files: dict[str, Path]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="triton-lora-") as scratch:
        for name, path in files.items():
            Path(scratch, name).parent.mkdir(exist_ok=True)
            Path(scratch, name).symlink_to(path.absolute())
        yield Path(scratch)


def _digest_in_place(path: Path, kind: Kind) -> str:
    files, named = list_path(path, kind, LIMITS[kind], str(path))
    sizes = {name: file.stat().st_size for name, file in files.items() if file.is_file()}
    try:
        choice = choose(sizes, named, kind, files.__getitem__, str(path))
        return digest_files(named_by_content({k: files[name] for k, name in choice.items()}))
    except OSError as error:
        raise unreadable(error, error.filename or str(path)) from error


@contextmanager
def _progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    from rich import console, progress

    terminal = console.Console(stderr=True)
    with progress.Progress(
        progress.TextColumn(description),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        console=terminal,
        transient=True,
        disable=not terminal.is_terminal,
    ) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)
