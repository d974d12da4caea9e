"""A sidecar on loopback, with a store of its own on real MinIO."""

import asyncio
import json
import secrets
import threading
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from aiohttp.test_utils import TestServer

from triton_lora.errors import TritonLoraError
from triton_lora.identity.manifests import Artifact
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.sidecar.client import Sidecar, SidecarLink
from triton_lora.sidecar.server import application
from triton_lora.sidecar.settings import Settings
from triton_lora.store.model_store import ModelStore

TOKEN = b"0123456789abcdef0123456789abcdef"
UID = "uid-of-the-pod"
MODEL = "support--0123456789ab"
OTHER = "support--ba9876543210"
_RECORDS = json.loads((Path(__file__).parents[1] / "identity/format-1/records.json").read_text())
_TEMPLATE = Artifact.model_validate(next(v for k, v in _RECORDS.items() if "/artifacts/" in k))


class Pod:
    def __init__(self, keys, folder):
        self.folder = folder
        self.repository = folder / "models"
        uri = f"s3://models/{secrets.token_hex(4)}"
        self.store = ModelStore(uri, keys)
        self.settings = Settings(
            uri, self.repository, UID, keys.endpoint, keys.region, folder, folder / "token"
        )
        (folder / "token").write_bytes(TOKEN + b"\n")
        (folder / "AWS_ACCESS_KEY_ID").write_text(f"{keys.access_key_id}\n")
        (folder / "AWS_SECRET_ACCESS_KEY").write_text(keys.secret_access_key)
        self.port = None

    def stored(self, files, edit=lambda files: files, **fields):
        """Returns the ModelFolder for a new artifact, and its files in the store."""
        key = secrets.token_hex(32)
        upload = self.store.begin("artifacts", key)
        added = edit({name: upload.add_bytes(f"files/{name}", e) for name, e in files.items()})
        upload.commit(_TEMPLATE.replace(upload=upload.name, files=added))
        return ModelFolder(config="x", artifact=key, upload=upload.name).replace(**fields), added

    @asynccontextmanager
    async def running(self, patience=20, **settings):
        app = application(replace(self.settings, **settings), patience)
        async with TestServer(app) as server:
            self.port = server.port
            yield self.client()

    def client(self, uid=UID, tokens=(TOKEN,), store=None, **more):
        link = SidecarLink(self.port, store or self.settings.store, tokens)
        return Sidecar("127.0.0.1", "triton-0", uid, link, **more)

    def run(self, story, **settings):
        async def whole():
            async with self.running(**settings) as sidecar:
                await story(sidecar)

        asyncio.run(whole())

    def files(self):
        """All that is on the volume, half-done work included."""
        paths = (path for path in self.repository.rglob("*") if path.is_file())
        return {path.relative_to(self.repository).as_posix() for path in paths}

    def stamps(self, model):
        paths = (self.repository / model, *(self.repository / model).rglob("*"))
        return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in paths}


class Hold:
    def __init__(self):
        self.downloads = 0
        self.reached, self.released = threading.Event(), threading.Event()


@contextmanager
def held_downloads():
    """Each real download waits at its end, with its files on the disk."""
    hold, download = Hold(), ModelStore.download

    def held(*arguments, **options):
        hold.downloads += 1
        download(*arguments, **options)
        hold.reached.set()
        assert hold.released.wait(60)

    with patch.object(ModelStore, "download", held):
        try:
            yield hold
        finally:
            hold.released.set()


async def failure(call):
    with pytest.raises(TritonLoraError) as raised:
        await call
    return raised.value
