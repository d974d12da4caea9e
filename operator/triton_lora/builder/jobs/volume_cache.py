"""Keeps bases and exports on a volume that Jobs share. Any fault in it is a cache miss."""

import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from triton_lora.identity.keys import fingerprint
from triton_lora.identity.manifests import Bundle
from triton_lora.store.model_store import ModelStore, is_intact

log = logging.getLogger(__name__)

# Longer than a Job's default limit, so that no running Job loses its files.
_IDLE_SECONDS = 24 * 3600


def cached_download(store: ModelStore, bundle: Bundle, volume: Path, fallback: Path) -> Path:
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
