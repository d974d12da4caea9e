"""Fetches for local commands, with the user's own files and logins and a progress bar."""

import base64
import json
import netrc
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from triton_lora.api.addresses import Address, parse_address
from triton_lora.errors import Refusal
from triton_lora.sources.digest import digest_files, digest_folder
from triton_lora.sources.engines import choose_engine, content_of
from triton_lora.sources.fetching import Fetched, arrange, gather, open_origin
from triton_lora.sources.filetypes import ARCHIVES, file_type
from triton_lora.sources.folders import list_path, unreadable
from triton_lora.sources.origin import Access, Content, Kind, Transfer
from triton_lora.sources.selection import choose, named_by_content, sole_archive
from triton_lora.sources.tree import Tree, is_model


@contextmanager
def local_copy(text: str, *, kind: Kind) -> Iterator[Fetched]:
    """Yields a source as a local path. A plain file or folder is used where it is.

    Downloads, unpacked archives and the links to a local engine last as long as the context.
    """
    # An unset variable in a script must not stand for the current folder.
    if not text:
        raise Refusal("InvalidOptions", f"The {kind} is empty. Name a file, folder or address.")
    source = parse_address(text) if "://" in text else Path(os.path.expanduser(text))
    if isinstance(source, Path) and _is_plain(source, kind):
        if kind == "base" and (engine := _engine_in(source)):
            files, content = engine
            with tempfile.TemporaryDirectory(prefix="triton-lora-") as links:
                for name, path in files.items():
                    Path(links, name).parent.mkdir(exist_ok=True)
                    Path(links, name).symlink_to(path.absolute())
                yield Fetched(Path(links), text, partial(digest_folder, Path(links)), content)
        else:
            yield Fetched(source, text, partial(_digest_in_place, source, kind))
        return
    with tempfile.TemporaryDirectory(prefix="triton-lora-") as scratch:
        folder = Path(scratch, kind)
        with _progress_bar(f"Fetching the {kind}") as show:
            access = _own_access(source) if isinstance(source, Address) else Access()
            transfer = Transfer(
                str(source), kind, access, Path(scratch), interactive=True, on_progress=show
            )
            files, resolved = gather(source, transfer)
        arrange(files, folder)
        yield Fetched(folder, resolved, partial(digest_folder, folder), transfer.content)


def list_folder(address: Address) -> list[str]:
    """Returns the names of all files below an address, with the user's own login."""
    with tempfile.TemporaryDirectory(prefix="triton-lora-") as scratch:
        given = (_own_access(address), Path(scratch))
        origin = open_origin(address, Transfer(str(address), "adapter", *given, interactive=True))
    if origin.named:
        raise Refusal("InvalidSource", f"{address} is a file. Name the folder that holds it.")
    return list(origin.sizes)


def _own_access(address: Address) -> Access:
    """Returns the user's own login from .netrc or Docker's config.

    A missing or malformed file counts as no login, and the server then denies access.
    """
    host, username, password = address.root, None, None
    with suppress(OSError, ValueError, LookupError, TypeError, netrc.NetrcParseError):
        if address.scheme == "https":
            # Not the "default" entry, which would hand a password to any pasted address.
            machines = netrc.netrc(os.environ.get("NETRC")).hosts
            username, _, password = machines.get(host) or machines[host.rpartition(":")[0]]
        elif address.scheme == "oci":
            folder = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
            key = "https://index.docker.io/v1/" if host == "docker.io" else host
            login = json.loads((folder / "config.json").read_bytes())["auths"][key]["auth"]
            username, _, password = base64.b64decode(login).decode().partition(":")
    return Access(username=username, password=password)


def _is_plain(path: Path, kind: Kind) -> bool:
    try:
        if not path.is_dir():
            return file_type(path) not in ARCHIVES
        # The top level decides for nearly every folder, which saves walking all of it.
        return not (
            sole_archive(os.listdir(path), kind)
            and sole_archive(list_path(path, kind, str(path))[0], kind)
        )
    except OSError as error:
        raise unreadable(error, str(path)) from error


def _local_tree(path: Path, kind: Kind) -> tuple[Tree, str | None]:
    files, named = list_path(path, kind, str(path))
    sizes = {name: file.stat().st_size for name, file in files.items() if file.is_file()}
    return Tree(sizes, files.__getitem__, str(path)), named


def _engine_in(path: Path) -> tuple[dict[str, Path], Content] | None:
    """Returns an engine's files by stable name, or None if the folder holds no engine."""
    try:
        if not path.is_dir() or is_model(os.listdir(path)):
            return None
        tree, _ = _local_tree(path, "base")
        choice = choose_engine(tree)
    except OSError as error:
        raise unreadable(error, error.filename or str(path)) from error
    chosen = {stable: tree.get(name) for stable, name in choice.items()}
    return (chosen, content_of(tree.sizes, choice)) if choice else None


def _digest_in_place(path: Path, kind: Kind) -> str:
    try:
        tree, named = _local_tree(path, kind)
        choice = choose(tree, named, kind)
        return digest_files(named_by_content({k: tree.get(name) for k, name in choice.items()}))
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
