"""A pool's store for async callers: calls in threads with timeouts, a cache, and a health check."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from triton_lora.api.conditions import Failure
from triton_lora.controller.pools.store_contents import StoreContents
from triton_lora.controller.runtime.shared_reads import SharedReads
from triton_lora.decide.actions import ModelRef
from triton_lora.decide.observation import Stored
from triton_lora.decide.ownership import STORE_TAKEN
from triton_lora.decide.state import failure_of
from triton_lora.errors import Outage, Refusal, StoreError, TritonLoraError
from triton_lora.identity.manifests import Artifact, Bundle, BundleKind, StoredArtifact
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.needs import Need
from triton_lora.serving.models import StoredModel, find_artifacts, folders_of, read_samples
from triton_lora.store.audit import Auditor, has
from triton_lora.store.model_store import ModelStore
from triton_lora.tasks import spawn
from triton_lora.verification.probes import Probe, Probes
from triton_lora.verification.samples import samples_from_bytes

log = logging.getLogger(__name__)

T = TypeVar("T")

_READ_SECONDS = 10.0
_COPY_SECONDS = 1800.0
# Copies get only some of the 64 threads. A read that waited for one would look like an outage.
_PARALLEL_COPIES = 16
_WATCH_SECONDS = 10.0
_RECHECK_SECONDS = 3.0
# The format record is the store's oldest object, so whatever expires files takes it first.
_FORMAT_SECONDS = 30.0
# Probes range from kilobytes, for a classifier, to 25 MB, for a large vocabulary.
_CACHED_PROBE_BYTES = 128 * 2**20
_CACHED_MODELS = 2000


@dataclass(eq=False)
class StoreSession:
    uri: str
    files: ModelStore
    on_change: Callable[[], None]
    acquire: Callable[["StoreSession"], Awaitable[None]] | None = None
    """Nothing is written until this has returned. It runs again when the store is emptied."""

    def __post_init__(self) -> None:
        self.uri = self.uri.rstrip("/")
        self.problem: Failure | None = None
        self.losses = 0
        """How often the store was found to have lost files. `on_change` follows each time."""
        self.contents = StoreContents()
        self.restored_at: dict[str, float] = {}
        """When each model's folder was last repaired, on the monotonic clock."""
        self._models: OrderedDict[str, StoredModel] = OrderedDict()
        self._probe_bytes = 0
        self._copy_slots = asyncio.Semaphore(_PARALLEL_COPIES)
        self._readings = SharedReads[StoredModel]()
        self._publishings = SharedReads[StoredModel]()
        self._folder_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._is_acquired = False
        self._auditor = Auditor(self.files)
        self._watchers = [spawn(self._watch()), spawn(self._watch_for_losses())]

    def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()

    async def check(self) -> None:
        try:
            if self._is_acquired and not await self._call(self.files.has_format):
                self.contents.note_loss()
                self._is_acquired = False
            if not self._is_acquired:
                if self.acquire:
                    await self.acquire(self)
                await self._call(self.files.check)
                self._is_acquired = True
        except TritonLoraError as error:
            self._set_problem(error)
            raise
        self._set_problem(None)

    async def ask(self, call: Callable[[ModelStore], T]) -> T:
        """Runs a call that makes a few small requests."""
        return await self._timed(lambda: call(self.files), _READ_SECONDS)

    async def work_on(self, call: Callable[[ModelStore], T]) -> T:
        """Runs a call that reads or copies whole models."""
        async with self._copy_slots:
            return await self._timed(lambda: call(self.files), _COPY_SECONDS)

    async def artifacts(self, model: ModelRef) -> tuple[StoredArtifact, StoredArtifact]:
        """Reads the model's own artifact and its engine's, bypassing the cache."""
        return await self._call(lambda: find_artifacts(self.files, model))

    def folder_lock(self, model: str) -> asyncio.Lock:
        """Returns the lock to hold while a model's folder is written or removed."""
        return self._folder_locks.setdefault(model, asyncio.Lock())

    async def find_upload(self, kind: BundleKind, key: str) -> Stored | Failure | None:
        model = Artifact if kind == "artifacts" else Bundle
        try:
            bundle = await self._call(lambda: self.files.find(kind, key, model))
        except Refusal as refusal:
            return failure_of(refusal)
        return Stored.of(bundle) if bundle else None

    async def missing(self, needs: Iterable[Need], afresh: bool) -> frozenset[str] | None:
        """Returns the paths of the needs that the store lacks, or None if it cannot be asked."""
        if self.problem is None:
            with suppress(StoreError):
                return await self.contents.missing(needs, self._has, afresh)
        return None

    async def _has(self, need: Need) -> bool:
        return await self._call(lambda: has(self.files, need))

    async def read_anew(self, model: ModelRef) -> StoredModel:
        """Reads a model from the store, bypassing the cache, and caches it."""
        if not self._is_acquired:
            await self.check()
        return await self._readings.read(model.name, lambda: self._read_and_cache(model))

    async def publish(self, model: ModelRef) -> StoredModel:
        """Makes sure that the model's folders in the store are complete."""
        return await self._publishings.read(model.name, lambda: self._publish(model))

    async def _publish(self, model: ModelRef) -> StoredModel:
        stored = await self.read_anew(model)
        for name, folder in folders_of(model, stored.own, stored.engine).items():
            await self._publish_folder(name, *folder)
        return stored

    async def _publish_folder(self, name: str, stored: StoredArtifact, folder: ModelFolder) -> None:
        # A second copy would touch the files of a model that the first has let Triton load.
        async with self.folder_lock(name):
            try:
                await self.work_on(lambda e: e.publish(name, stored.key, stored.artifact, folder))
            except StoreError as error:
                # An outage is waited out. A store that answers, but is full or read-only, is not.
                await self.check()
                message = f"The operator can read the store but not write to it. {error}"
                raise Outage("StoreNotWritable", message) from error

    async def model(self, model: ModelRef) -> StoredModel:
        if model.name not in self._models:
            return await self._readings.read(model.name, lambda: self._read_and_cache(model))
        self._models.move_to_end(model.name)
        return self._models[model.name]

    async def _read_and_cache(self, model: ModelRef) -> StoredModel:
        self._evict(model.name)
        stored = await self._call(lambda: self._read_model(model))
        self._models[model.name] = stored
        self._probe_bytes += stored.own.artifact.probes.size
        while self._probe_bytes > _CACHED_PROBE_BYTES or len(self._models) > _CACHED_MODELS:
            self._evict(next(iter(self._models)))
        return stored

    def _evict(self, model: str) -> None:
        if stored := self._models.pop(model, None):
            self._probe_bytes -= stored.own.artifact.probes.size

    async def samples(self, key: str) -> list[Probe]:
        return await self._call(lambda: samples_from_bytes(read_samples(self.files, key)))

    def _read_model(self, model: ModelRef) -> StoredModel:
        own, engine = find_artifacts(self.files, model)
        probes = Probes.from_bytes(self.files.read_file(own.artifact.probes))
        return StoredModel(own, engine, probes)

    async def _call(self, call: Callable[[], T]) -> T:
        try:
            return await self._timed(call, _READ_SECONDS)
        except StoreError as error:
            self._set_problem(error)
            raise

    async def _timed(self, call: Callable[[], T], seconds: float) -> T:
        try:
            return await asyncio.wait_for(asyncio.to_thread(call), seconds)
        except TimeoutError as error:
            message = f"{self.uri} at {self.files.endpoint} gave no answer in time."
            raise StoreError("StoreUnreachable", message) from error

    def _set_problem(self, error: TritonLoraError | None) -> None:
        # Only the first wording of an outage is kept, since each would be a status write.
        problem = failure_of(error) if error else None
        other_owner = problem and problem.reason == STORE_TAKEN and problem != self.problem
        if other_owner or (error and error.reason) != (self.problem and self.problem.reason):
            self.problem = problem
            self.on_change()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_RECHECK_SECONDS if self.problem else _WATCH_SECONDS)
            if self.problem or not await self._accepts_connections():
                with suppress(TritonLoraError):
                    await self.check()

    async def _watch_for_losses(self) -> None:
        await asyncio.sleep(_RECHECK_SECONDS)
        while True:
            has_changed = False
            if self.problem is None:
                try:
                    await self.check()
                    has_changed = self.contents.is_listing_due and await self._audit()
                except TritonLoraError as error:
                    log.warning("%s was not checked for lost files: %s", self.uri, error)
            if self.contents.has_news:
                self.contents.has_news, has_changed = False, True
                self.losses += 1
            if has_changed:
                self.on_change()
            await asyncio.sleep(_FORMAT_SECONDS)

    async def _audit(self) -> bool:
        """Lists the store. Returns whether the resources must look for what they need."""
        look = self._auditor.glance if self.contents.begin_listing() else self._auditor.audit
        try:
            found = await self.work_on(lambda _: look())
        except StoreError:
            self.contents.suspect()
            raise
        if self.acquire and not found.has_owner:
            self._is_acquired = False
            self.contents.note_loss()
        if found.torn:
            self.contents.note_loss()
        return self.contents.take_listing(found.paths)

    async def _accepts_connections(self) -> bool:
        """Opens a TCP connection, which finds a dead store without a logged or billed request."""
        url = urlsplit(self.files.endpoint)
        port = url.port or (443 if url.scheme == "https" else 80)
        try:
            _, writer = await asyncio.wait_for(asyncio.open_connection(url.hostname, port), 3)
        except (OSError, TimeoutError):
            return False
        writer.close()
        return True
