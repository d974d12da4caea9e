"""What a Job's step works with: the store, a scratch folder, and the cache volume."""

import logging
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from triton_lora.api.pool import StoreSpec
from triton_lora.builder.bases import Base
from triton_lora.builder.jobs.credentials import source_access
from triton_lora.builder.jobs.single_tensors import SingleTensors
from triton_lora.builder.jobs.volume_cache import cached_download
from triton_lora.identity.jobs import Fetch
from triton_lora.identity.manifests import BaseBundle, Bundle
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.sources import Fetched, Kind, fetch
from triton_lora.store.model_store import ModelStore

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobContext:
    spec: StoreSpec
    store: ModelStore
    scratch: Path
    job: str
    cache: Path | None

    def download_shared(self, bundle: Bundle, name: str) -> Path:
        """For what many Jobs need."""
        if self.cache:
            return cached_download(self.store, bundle, self.cache, self.scratch / name)
        return self.store.download(bundle, self.scratch / name)

    def fetch(self, request: Fetch, kind: Kind, room: int | None = None) -> Fetched:
        log.info("Fetching the %s", kind)
        return fetch(
            request.source.uri,
            self.scratch / kind,
            kind=kind,
            access=source_access(request, self.spec, "samples" if kind == "samples" else "source"),
            expected_digest=request.source.digest,
            room=room,
        )

    def base_index(self, digest: str) -> BaseIndex:
        bundle = self.store.require("bases", digest, BaseBundle)
        return BaseIndex.model_validate_json(self.store.read_file(bundle.index))

    def base(self, digest: str) -> Base:
        """Its files are downloaded when they are first asked for."""
        bundle = self.store.require("bases", digest, Bundle)
        small = {name: file for name, file in bundle.files.items() if name.endswith(".json")}
        settings = Bundle(upload=bundle.upload, files=small)
        return Base(
            self.base_index(digest),
            folder=cache(lambda: self.download_shared(bundle, "base")),
            settings=cache(lambda: self.store.download(settings, self.scratch / "settings")),
        )

    def base_to_inspect(self, digest: str) -> Base:
        """Only the tensors that are read get downloaded."""
        base, bundle = self.base(digest), self.store.require("bases", digest, Bundle)
        folder = self.scratch / "tensors"
        tensors = SingleTensors(self.store, bundle, base.index, folder, base.checkpoint)
        return replace(base, on_demand=tensors.checkpoint)
