"""Reads the value of a Secret."""

from codecs import BOM_UTF8
from pathlib import Path


def secret_bytes(data: bytes) -> bytes:
    """Drops the byte order mark and the line break that editors and `echo` add.

    Use it for a value that need not be text, such as a signing key, which decoding would change.
    """
    return data.removeprefix(BOM_UTF8).strip()


def secret_text(data: bytes) -> str:
    """Returns the value as text, without a byte order mark or surrounding white space."""
    return secret_bytes(data).decode(errors="replace").strip()


def mounted(path: Path) -> bytes:
    """Returns a value of a mounted Secret or ConfigMap. A missing one is empty."""
    try:
        return path.read_bytes()
    except OSError:
        return b""
