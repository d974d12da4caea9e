"""The identity of a source.

Artifact keys and users' manifests hold these digests, so the format never changes: it is the
SHA-256 of what `sha256sum` prints for the files, in the order of their names.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from triton_lora.store.hashing import file_sha256


def digest_folder(folder: Path) -> str:
    """Digests every file. For a fetched folder, this equals `Fetched.digest`."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return digest_files({path.relative_to(folder).as_posix(): path for path in paths})


def digest_files(files: Mapping[str, Path]) -> str:
    lines = "".join(f"{file_sha256(files[name])}  {name}\n" for name in sorted(files))
    return f"sha256:{hashlib.sha256(lines.encode()).hexdigest()}"
