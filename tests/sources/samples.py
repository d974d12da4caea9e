"""Small sources. Fetching never parses weights, so only their first bytes need to be right."""

import io
import json
import tarfile
import zipfile
from contextlib import contextmanager

import pytest

from triton_lora.api.addresses import parse_prefix
from triton_lora.errors import Refusal

WEIGHTS = (2).to_bytes(8, "little") + b"{}"
PICKLE = b"\x80\x02}."
ADAPTER = {"adapter_config.json": b'{"r": 4}', "adapter_model.safetensors": WEIGHTS}
BASE = {"config.json": b"{}", "model.safetensors": WEIGHTS, "vocab.txt": b"a\n"}
# Users' manifests and stores hold digests. If this value has to change, all of them break.
ADAPTER_DIGEST = "sha256:3e2f58f447729cd6c8b777a00a653aa6bc3fe872971895ca64c372692793d211"
CLUTTER = {
    "README.md": b"# An adapter",
    "optimizer.pt": PICKLE,
    "rng_state_0.pth": PICKLE,
    "training_args.bin": PICKLE,
    "trainer_state.json": b"{}",
    ".DS_Store": b"\0",
    "._adapter_model.safetensors": b"\0",
    ".git/lfs/weights.bin": PICKLE,
    "__MACOSX/adapter_model.bin": b"\0",
}


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def read(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def as_json(value):
    return json.dumps(value).encode()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(files, *special, mode="w:gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for member in special:
            archive.addfile(member)
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def tar_member(name, kind, target=""):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, target
    return member


def prefixes(*texts):
    return tuple(map(parse_prefix, texts))


@contextmanager
def fails(reason, match=None, error=Refusal):
    with pytest.raises(error, match=match) as caught:
        yield caught
    assert caught.value.reason == reason, caught.value.message
