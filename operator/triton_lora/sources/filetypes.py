"""Tells a file's type by its first bytes. A download link often has no usable name."""

import re
from pathlib import Path
from typing import Literal

FileType = Literal["safetensors", "pickle", "nemo", "zip", "gzip", "tar", "html", "unknown"]
ARCHIVES: tuple[FileType, ...] = ("zip", "gzip", "tar")

# torch.save writes a zip too, and starts it with one of its own records.
_TORCH_RECORD = re.compile(rb"[^/]*/(data\.pkl|version|byteorder|\.format_version|data/[0-9]+)")
_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|script|meta|!--)", re.I)


def file_type(path: Path) -> FileType:
    with path.open("rb") as file:
        head = file.read(1024)
    # First, because the header's length can begin with the magic bytes of any other type.
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        first_name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return "pickle" if _TORCH_RECORD.fullmatch(first_name) else "zip"
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    if head[257:262] == b"ustar":
        from triton_lora.lora.formats.nemo import nemo_members

        # A NeMo archive counts as one weights file: unpacking would separate it from its config.
        return "nemo" if nemo_members(path) else "tar"
    if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "pickle"
    return "html" if _HTML.match(head) else "unknown"
