"""Adds to a stored base or adapter the files that an earlier release did not read."""

import logging
import shutil
from typing import NamedTuple

from triton_lora.builder.jobs.context import JobContext
from triton_lora.builder.jobs.credentials import source_access
from triton_lora.errors import Refusal
from triton_lora.identity.jobs import Fetch
from triton_lora.identity.manifests import Bundle
from triton_lora.sources import Fetched, Kind
from triton_lora.sources.digest import file_sha256
from triton_lora.sources.listing import stable_names

log = logging.getLogger(__name__)


class Completion(NamedTuple):
    fetched: Fetched | None = None
    """None if the stored files are kept as they are."""
    note: str | None = None


def complete(
    stored: Bundle, request: Fetch, kind: Kind, context: JobContext, room: int | None = None
) -> Completion:
    """Fetches the source again if it has more files, and only if the stored ones are unchanged.

    To follow a source that has changed would be an update that nobody asked for.
    """
    source = request.source
    unpinned = request.replace(source=source.replace(digest=None))
    try:
        access = source_access(request, context.spec, "source")
        names = stable_names(source.uri, context.scratch, kind=kind, access=access)
        if names is not None and names <= stored.files.keys():
            return Completion()
        fetched = context.fetch(unpinned, kind, room)
    except Refusal as error:
        return _unconfirmed(f"could not be read again ({error.reason})", kind, context)
    if not holds_all(fetched, stored):
        return _unconfirmed("has other files now", kind, context)
    if source.digest not in (None, fetched.digest):
        raise Refusal(
            "DigestMismatch",
            f"This release reads more files of the {kind} than source.digest covers. The others "
            f"are unchanged. To serve it whole, set source.digest to {fetched.digest}.",
        )
    return Completion(fetched)


def holds_all(fetched: Fetched, stored: Bundle) -> bool:
    paths = {name: fetched.path / name for name in stored.files}
    return all(p.is_file() and file_sha256(p) == stored.files[n].sha256 for n, p in paths.items())


def _unconfirmed(cause: str, kind: Kind, context: JobContext) -> Completion:
    shutil.rmtree(context.scratch / kind, ignore_errors=True)
    note = (
        f"The source {cause}, so the files that an earlier release stored are kept. They lack any "
        "sentence-transformers modules, and any weights that lay beside the adapter's file. "
        "Restore or allow the source, and retry."
    )
    log.warning("%s", note)
    return Completion(note=note)
