"""A pool's store, as the event loop uses it: off the loop, with deadlines, and watched."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from triton_lora.api.conditions import Failure
from triton_lora.artifacts.layout import manifest_key
from triton_lora.artifacts.manifests import Artifact, Bundle, BundleKind
from triton_lora.artifacts.parts import engine_part, own_part
from triton_lora.artifacts.probes import Probe, Probes
from triton_lora.artifacts.samples import SAMPLES_FILE, samples_from_bytes
from triton_lora.clients.model_store import ModelStore
from triton_lora.clients.store import StoreError
from triton_lora.clients.triton_config import model_config_text
from triton_lora.controller.shared_reads import SharedReads
from triton_lora.controller.tasks import spawn
from triton_lora.decide.actions import ModelRef
from triton_lora.decide.observation import Stored
from triton_lora.decide.state import failure_of
from triton_lora.decide.tenancy import STORE_TAKEN
from triton_lora.errors import Outage, Refusal, TritonLoraError

T = TypeVar("T")

_READ_SECONDS = 10.0
_COPY_SECONDS = 1800.0
# Of the 64 threads. A read that waits too long for one would look like an outage.
_PARALLEL_COPIES = 16
_WATCH_SECONDS = 10.0
_RECHECK_SECONDS = 3.0
# Probes range from kilobytes, for a classifier, to 25 MB, for a large vocabulary.
_PROBE_BYTES_KEPT = 128 * 2**20
_DELIVERIES_KEPT = 2000


class StaleModel(Exception):
    """The upload that a model was named after has left the store."""


@dataclass(frozen=True)
class Found:
    key: str
    artifact: Artifact
    uri: str
    """Of its manifest."""


@dataclass(frozen=True)
class Delivery:
    """What it takes to load a model and to tell whether it answers rightly."""

    artifact: Artifact
    probes: Probes
    manifest_uri: str
    key: str = ""
    engine: Found | None = None
    """The same artifact, except for a runtime adapter."""

    @property
    def own(self) -> Found:
        return Found(self.key, self.artifact, self.manifest_uri)


def config_of(model: ModelRef, own: Found) -> str:
    backend, signature = model.revision.recipe.engine.backend, own.artifact.signature
    assert backend, "a recipe names its backend"
    return model_config_text(model.name, backend, signature, model.revision.serving)


class StoreSession:
    def __init__(
        self,
        uri: str,
        store: ModelStore,
        on_change: Callable[[], None],
        claim: Callable[["StoreSession"], Awaitable[None]] | None = None,
    ) -> None:
        """Nothing is written until `claim` has returned once."""
        self.uri = uri.rstrip("/")
        self.problem: Failure | None = None
        self.files = store
        self.restored_at: dict[str, float] = {}
        """By model, on the monotonic clock."""
        self._on_change = on_change
        self._claim = claim
        self._deliveries: OrderedDict[str, Delivery] = OrderedDict()
        self._probe_bytes = 0
        self._copy_slots = asyncio.Semaphore(_PARALLEL_COPIES)
        self._readings = SharedReads[Delivery]()
        self._publishings = SharedReads[Delivery]()
        self._folder_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._watcher = spawn(self._watch())

    def close(self) -> None:
        self._watcher.cancel()

    async def check(self) -> None:
        try:
            if self._claim:
                await self._claim(self)
                self._claim = None
            await self._call(self.files.check)
        except TritonLoraError as error:
            self._set_problem(error)
            raise
        self._set_problem(None)

    async def ask(self, call: Callable[[ModelStore], T]) -> T:
        """For a few small requests."""
        return await self._timed(lambda: call(self.files), _READ_SECONDS)

    async def work_on(self, call: Callable[[ModelStore], T]) -> T:
        """For reading or copying whole models."""
        async with self._copy_slots:
            return await self._timed(lambda: call(self.files), _COPY_SECONDS)

    async def artifacts(self, model: ModelRef) -> tuple[Found, Found]:
        """Its own and its engine's, by the store and not by memory."""
        return await self._call(lambda: self._find_both(model))

    def folder_lock(self, model: str) -> asyncio.Lock:
        """Held while a model's folder is written or removed."""
        return self._folder_locks.setdefault(model, asyncio.Lock())

    async def find_upload(self, kind: BundleKind, key: str) -> Stored | Failure | None:
        model = Artifact if kind == "artifacts" else Bundle
        try:
            bundle = await self._call(lambda: self.files.find(kind, key, model))
        except Refusal as refusal:
            return failure_of(refusal)
        return Stored.of(bundle) if bundle else None

    async def read_anew(self, model: ModelRef) -> Delivery:
        """By the store and not by memory."""
        if self._claim:
            await self.check()
        return await self._readings.read(model.name, lambda: self._read_and_keep(model))

    async def publish(self, model: ModelRef) -> Delivery:
        """Makes sure that the model's folder in the store is whole."""
        return await self._publishings.read(model.name, lambda: self._publish(model))

    async def _publish(self, model: ModelRef) -> Delivery:
        delivery = await self.read_anew(model)
        own, config = delivery.own, config_of(model, delivery.own)
        # A second copy would touch the files of a model that the first has let Triton load.
        async with self.folder_lock(model.name):
            try:
                await self.work_on(lambda e: e.publish(model.name, own.key, own.artifact, config))
            except StoreError as error:
                # An outage is waited out. A store that answers, but is full or read-only, is not.
                await self.check()
                message = f"The operator can read the store but not write to it. {error}"
                raise Outage("StoreNotWritable", message) from error
        return delivery

    async def delivery(self, model: ModelRef) -> Delivery:
        if model.name not in self._deliveries:
            return await self._readings.read(model.name, lambda: self._read_and_keep(model))
        self._deliveries.move_to_end(model.name)
        return self._deliveries[model.name]

    async def _read_and_keep(self, model: ModelRef) -> Delivery:
        self._drop_delivery(model.name)
        delivery = await self._call(lambda: self._read_delivery(model))
        self._deliveries[model.name] = delivery
        self._probe_bytes += delivery.artifact.probes.size
        while self._probe_bytes > _PROBE_BYTES_KEPT or len(self._deliveries) > _DELIVERIES_KEPT:
            self._drop_delivery(next(iter(self._deliveries)))
        return delivery

    def _drop_delivery(self, model: str) -> None:
        if delivery := self._deliveries.pop(model, None):
            self._probe_bytes -= delivery.artifact.probes.size

    async def samples(self, key: str) -> list[Probe]:
        def read() -> list[Probe]:
            file = self.files.require("samples", key, Bundle).files[SAMPLES_FILE]
            return samples_from_bytes(self.files.read_file(file))

        return await self._call(read)

    def _read_delivery(self, model: ModelRef) -> Delivery:
        own, engine = self._find_both(model)
        probes = Probes.from_bytes(self.files.read_file(own.artifact.probes))
        return Delivery(own.artifact, probes, own.uri, own.key, engine)

    def _find_both(self, model: ModelRef) -> tuple[Found, Found]:
        recipe, build = model.revision.recipe, model.build
        own = engine = self._find(own_part(recipe, build.target).key, build.upload)
        if recipe.mode and build.engine:
            engine = self._find(engine_part(recipe, build.target).key, build.engine.upload)
        return own, engine

    def _find(self, key: str, upload: str | None) -> Found:
        artifact = self.files.find("artifacts", key, Artifact)
        if artifact is None or artifact.upload != upload:
            raise StaleModel
        return Found(key, artifact, f"{self.uri}/{manifest_key('artifacts', key)}")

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
            message = f"{self.uri} at {self.files.bucket.endpoint} gave no answer in time."
            raise StoreError("StoreUnreachable", message) from error

    def _set_problem(self, error: TritonLoraError | None) -> None:
        # Only the first wording of an outage is kept, since each would be a status write.
        problem = failure_of(error) if error else None
        other_owner = problem and problem.reason == STORE_TAKEN and problem != self.problem
        if other_owner or (error and error.reason) != (self.problem and self.problem.reason):
            self.problem = problem
            self._on_change()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_RECHECK_SECONDS if self.problem else _WATCH_SECONDS)
            if self.problem or not await self._accepts_connections():
                with suppress(TritonLoraError):
                    await self.check()

    async def _accepts_connections(self) -> bool:
        """Notices a store that has gone, without a request to log or to pay for."""
        url = urlsplit(self.files.bucket.endpoint)
        port = url.port or (443 if url.scheme == "https" else 80)
        try:
            _, writer = await asyncio.wait_for(asyncio.open_connection(url.hostname, port), 3)
        except (OSError, TimeoutError):
            return False
        writer.close()
        return True
