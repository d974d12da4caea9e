"""Writes a whole export, or adds one adapter to a repository. A failure leaves what was there."""

import json
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from triton_lora.errors import Refusal
from triton_lora.export import startup
from triton_lora.export.contents import Contents, Report
from triton_lora.export.models import Served, left_behind, write_models
from triton_lora.identity.manifests import Record

RECORD_FILE = "export.json"
START_SCRIPT = "start.sh"
ARCHIVE = "model.tar.gz"
ENVIRONMENT_FILE = "environment.json"
SCRATCH_PREFIX = ".partial-"


class Export(Record):
    adapters: dict[str, Served]
    flags: list[str]
    """Of tritonserver. Empty for SageMaker, whose entry point makes them from `environment`."""
    environment: dict[str, str]
    entries: list[str]
    """What a later export into this folder removes."""


def export_repository(
    contents: Contents,
    out: Path,
    *,
    sagemaker: bool = False,
    mount: str | None = None,
    replace: bool = False,
    report: Report = print,
) -> Export:
    """Writes a repository, or SageMaker's archive of one. `mount` is where Triton will see it."""
    mount = _mount(contents, out, (mount or startup.SAGEMAKER_MOUNT) if sagemaker else mount)
    if sagemaker:
        startup.check_for_sagemaker(contents)
    earlier = _earlier_entries(out, replace)
    with new_entries(out, last=RECORD_FILE, retired=lambda new: earlier) as folder:
        export = (_write_archive if sagemaker else _write_repository)(
            contents, folder, mount, report
        )
        export = export.replace(entries=sorted(path.name for path in folder.iterdir()))
        (folder / RECORD_FILE).write_bytes(export.to_bytes())
    return export


def add_adapter(
    contents: Contents, repository: Path, *, mount: str | None, replace: bool, report: Report
) -> None:
    (name,) = contents.adapters
    mount = _mount(contents, repository, mount)
    require_free(repository / name, replace)
    with new_entries(repository, last=name, retired=partial(left_behind, repository, name)) as new:
        write_models(contents, new, mount, report, beside=repository)
        require_free(repository / name, replace)


def _mount(contents: Contents, out: Path, given: str | None) -> str:
    mount = str(out.resolve()) if given is None else given
    startup.check_mount(contents, mount)
    return mount


def _earlier_entries(out: Path, replace: bool) -> list[str]:
    """Returns what an earlier export left in `out`, and refuses if anything else is there."""
    present = {path.name for path in out.glob("*") if not path.name.startswith(SCRATCH_PREFIX)}
    if not present:
        return []
    if RECORD_FILE not in present:
        raise Refusal("OutputExists", f"{out} is not empty, and no export. Name a new folder.")
    if not replace:
        raise Refusal("OutputExists", f"{out} has an export. Name a new folder, or pass --force.")
    earlier = Export.from_bytes((out / RECORD_FILE).read_bytes(), str(out / RECORD_FILE))
    if others := present - {RECORD_FILE, *earlier.entries}:
        raise Refusal(
            "OutputExists",
            f"{out} has {min(others)}, which its export did not write. Move that away, or name a "
            "new folder.",
        )
    return sorted(present)


def _write_repository(contents: Contents, folder: Path, mount: str, report: Report) -> Export:
    written = write_models(contents, folder, mount, report)
    (folder / START_SCRIPT).write_text(startup.start_script(written, mount), "utf-8")
    (folder / START_SCRIPT).chmod(0o755)
    flags, environment = startup.triton_flags(written, mount), dict(written.launch.environment)
    return Export(adapters=written.adapters, flags=flags, environment=environment, entries=[])


def _write_archive(contents: Contents, folder: Path, mount: str, report: Report) -> Export:
    with TemporaryDirectory(dir=folder) as models:
        written = write_models(contents, Path(models), mount, report)
        report(f"Writing {ARCHIVE}")
        # Weights hardly shrink, so a higher level would only take longer.
        with tarfile.open(folder / ARCHIVE, "w:gz", compresslevel=1) as archive:
            for model in sorted(Path(models).iterdir()):
                archive.add(model, model.name, filter=_readable_by_all)
    environment = startup.sagemaker_environment(contents, written)
    (folder / ENVIRONMENT_FILE).write_text(json.dumps(environment, indent=1) + "\n")
    return Export(adapters=written.adapters, flags=[], environment=environment, entries=[])


def _readable_by_all(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    mode = 0o755 if entry.isdir() else 0o644
    entry.mode, entry.uid, entry.gid, entry.uname, entry.gname = mode, 0, 0, "", ""
    return entry


@contextmanager
def new_entries(
    repository: Path, *, last: str, retired: Callable[[Path], Iterable[str]] = lambda new: ()
) -> Iterator[Path]:
    """Gives an empty folder. If the block succeeds, what is in it moves into the repository.

    `last` is the entry that needs the others. `retired` is given that folder, and names the
    entries to remove.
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
            moves = [(repository / name, old / name) for name in {*coming, *retired(new)}]
            _move_all([*moves, *((new / name, repository / name) for name in coming)])
    except BaseException:
        for folder in created:
            with suppress(OSError):
                folder.rmdir()
        raise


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
