"""What a Job's step works with: the store, a scratch folder, and the cache volume."""

import logging
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from triton_lora.api.pool import StoreSpec
from triton_lora.builder.bases import Base
from triton_lora.builder.jobs.credentials import source_access
from triton_lora.builder.jobs.single_tensors import SingleTensors
from triton_lora.errors import Outage
from triton_lora.identity.jobs import Fetch, Role
from triton_lora.identity.keys import fingerprint
from triton_lora.identity.manifests import BaseBundle, Bundle, BundleKind, StoredFile
from triton_lora.lora.base.checkpoint import BaseIndex, open_checkpoint
from triton_lora.sources import Fetched, Kind, fetch
from triton_lora.store.model_store import ModelStore, is_intact

log = logging.getLogger(__name__)
# Longer than a Job's default limit, so that no running Job loses its files.
_IDLE_SECONDS = 24 * 3600


@dataclass(frozen=True)
class JobContext:
    spec: StoreSpec
    store: ModelStore
    scratch: Path
    job: str
    cache: Path | None
    stored: dict[Path, StoredFile] = field(default_factory=dict)
    """Where each downloaded file of a base or an export lies in the store."""

    def download(self, kind: BundleKind, identity: str) -> Path:
        """Returns a bundle's folder. Bases and exports are cached, since many Jobs need them."""
        log.info("Downloading the %s", name := kind.removesuffix("s"))
        bundle = self.store.require(kind, identity, Bundle)
        folder = self.scratch / f"{name}-{identity[-12:]}"
        if self.cache and kind != "adapters":
            folder = _cached_download(self.store, bundle, self.cache, folder)
        else:
            self.store.download(bundle, folder)
        if kind != "adapters":
            self.stored.update({folder / name: file for name, file in bundle.files.items()})
        return folder

    def read_timings(self, key: str) -> bytes:
        with suppress(Outage):
            return self.store.read_timings(key)
        return b""

    def write_timings(self, key: str, timings: bytes) -> None:
        with suppress(Outage):  # it only saves time, and the engine has taken minutes
            self.store.write_timings(key, timings)

    def fetch(
        self, request: Fetch, kind: Kind, room: int | None = None, role: Role | None = None
    ) -> Fetched:
        """`role` is for an entry of the stack."""
        log.info("Fetching the %s", kind)
        usual = "samples" if kind == "samples" else "source"
        return fetch(
            request.source.uri,
            self.scratch / (role or kind),
            kind=kind,
            access=source_access(request, self.spec, role or usual),
            expected_digest=request.source.digest,
            room=room,
        )

    def base(self, digest: str) -> Base:
        """Returns a stored base, whose files are downloaded when they are first asked for."""
        bundle = self.store.require("bases", digest, BaseBundle)
        small = {name: file for name, file in bundle.files.items() if name.endswith(".json")}
        settings = Bundle(upload=bundle.upload, files=small)
        folder = cache(lambda: self.download("bases", digest))
        return Base(
            BaseIndex.model_validate_json(self.store.read_file(bundle.index)),
            folder=folder,
            settings=cache(lambda: self.store.download(settings, self.scratch / "settings")),
            checkpoint=cache(lambda: open_checkpoint(folder())),
        )

    def base_to_inspect(self, digest: str) -> Base:
        """Returns a stored base of which only the tensors that are read get downloaded."""
        base, bundle = self.base(digest), self.store.require("bases", digest, Bundle)
        folder = self.scratch / "tensors"
        tensors = SingleTensors(self.store, bundle, base.index, folder, base.checkpoint)
        return replace(base, checkpoint=cache(tensors.checkpoint))


def _cached_download(store: ModelStore, bundle: Bundle, volume: Path, fallback: Path) -> Path:
    """Keeps the files on a volume that Jobs share. Any fault in it is a cache miss."""
    cache = volume / "triton-lora-1"
    folder = cache / fingerprint(*sorted(f"{n} {f.sha256}" for n, f in bundle.files.items()))
    try:
        # Probes are computed from these bytes too, so they would not reveal any damage.
        if is_intact(bundle, folder):
            log.info("Found it on the cache volume")
            with suppress(OSError):
                os.utime(folder)
            return folder
        cache.mkdir(exist_ok=True)
        _evict_idle(cache, sum(file.size for file in bundle.files.values()))
        with TemporaryDirectory(dir=cache) as scratch:
            fresh = store.download(bundle, Path(scratch, "files"))
            folder.mkdir(exist_ok=True)
            # File by file: another Job may be doing the same, or reading what is there.
            for name in bundle.files:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (fresh / name).replace(folder / name)
        return folder
    except OSError as error:
        log.warning("The cache volume cannot be used, so the store is read: %s", error)
        return store.download(bundle, fallback)


def _evict_idle(cache: Path, needed: int) -> None:
    for entry in sorted(cache.iterdir(), key=os.path.getmtime):
        in_use = time.time() - entry.stat().st_mtime < _IDLE_SECONDS
        if in_use or shutil.disk_usage(cache).free > needed:
            return
        shutil.rmtree(entry, ignore_errors=True)
