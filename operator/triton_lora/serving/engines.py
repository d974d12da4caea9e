"""Loads and evicts what a replica's adapters share: engines, factors, the router and folders."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Set
from contextlib import asynccontextmanager, suppress
from typing import Protocol

from triton_lora.decide.capacity.eviction import folders_to_keep, spare_models, unheld_shared
from triton_lora.errors import TritonLoraError
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.names import ENGINE_PREFIX, READINESS_MODEL, ROUTER, adapter_of
from triton_lora.router.client import engine_has_died, router_has_died
from triton_lora.tasks import spawn
from triton_lora.triton.client import Triton
from triton_lora.triton.config import called_by, is_managed, reports_health
from triton_lora.triton.errors import TritonError

log = logging.getLogger(__name__)

# After the operator starts, nothing is evicted for this long, so that rollouts can resume.
_HANDOVER_SECONDS = 30.0
_RETRY_SECONDS = 5.0


class Folders(Protocol):
    """A local model repository."""

    async def repository(self) -> str: ...
    async def pull(self, model: str, folder: ModelFolder) -> None: ...
    async def keep_only(self, models: set[str]) -> None: ...


class _Host(Protocol):
    @property
    def triton(self) -> Triton: ...

    @property
    def sidecar(self) -> Folders | None: ...

    @property
    def has_control(self) -> bool:
        """Whether we, and not the sidecar, may act on this Triton while it is not ready."""


class SharedEngines:
    def __init__(self, server: _Host) -> None:
        self._server = server
        self._held: Counter[str] = Counter()
        self._called: dict[str, set[str]] = {}
        self._loads: dict[str, asyncio.Task[None]] = {}
        self._evicting = asyncio.Lock()
        self._woken = asyncio.Event()
        self._router_check: asyncio.Task[None] | None = None
        self._engine_check: asyncio.Task[None] | None = None
        self._reports_health: dict[str, bool] = {}
        self._handovers: set[asyncio.Task[None]] = set()
        self._router_calls: set[asyncio.Timeout] = set()
        self._task = spawn(self._run())

    def wake(self) -> None:
        self._woken.set()

    def suspect_router(self) -> None:
        if self._router_check is None or self._router_check.done():
            self._router_check = spawn(self._unload_dead_router())

    def check_engines(self, loaded: Set[str]) -> None:
        """Finds the engines whose process has died, and has them loaded again."""
        engines = {each for each in loaded if each.startswith(ENGINE_PREFIX)}
        self._reports_health = {n: e for n, e in self._reports_health.items() if n in engines}
        to_ask = [each for each in engines if self._reports_health.get(each, True)]
        if to_ask and (self._engine_check is None or self._engine_check.done()):
            self._engine_check = spawn(self._unload_dead_engines(to_ask))

    def close(self) -> None:
        checks = (self._router_check, self._engine_check)
        for task in filter(None, (self._task, *checks, *self._handovers, *self._loads.values())):
            task.cancel()

    @asynccontextmanager
    async def holding(self, *models: str) -> AsyncIterator[None]:
        """Protects these models from eviction until a loaded revision refers to them."""
        async with self._evicting:
            self._held.update(models)
        try:
            yield
        finally:
            # Released under the lock, so that an eviction sees either the hold or the loaded
            # revision.
            spawn(self._release(models))

    @asynccontextmanager
    async def calling_router(self) -> AsyncIterator[None]:
        """Fails the call if the router is found dead, since Triton would never answer it."""
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._router_calls.add(limit)
                yield
        except TimeoutError as error:
            raise TritonError("TritonError", f"the process of {ROUTER} has died") from error
        finally:
            self._router_calls.discard(limit)

    async def load_once(self, model: str, load: Callable[[], Awaitable[None]]) -> None:
        """Loads a model once for all concurrent callers, since a failed load can leak GPU
        memory."""

        async def run() -> None:
            try:
                async with self.holding(model):
                    if not await self._server.triton.is_loaded(model):
                        async with self._evicting:
                            await self._unload_spare()
                        await load()
            finally:
                del self._loads[model]

        if model not in self._loads:
            self._loads[model] = asyncio.create_task(run())
        await asyncio.shield(self._loads[model])

    async def _unload_dead_router(self) -> None:
        """Unloads a dead router. Its revisions go too, and their adapters load them again."""
        triton = self._server.triton
        with suppress(TritonLoraError):
            if not await router_has_died(triton):
                return
            log.warning("The router on %s has died, and is loaded again.", triton.address)
            # Hold everything, or the engines would be evicted while they have no revision.
            loaded = tuple(await triton.request_counts())
            async with self.holding(*loaded):
                await triton.unload(ROUTER)
                while self._router_calls:
                    self._router_calls.pop().reschedule(0)
                self._hand_over(loaded)

    async def _unload_dead_engines(self, engines: list[str]) -> None:
        """The adapters of an engine that is gone load it again, and verify it."""
        triton = self._server.triton
        with suppress(TritonLoraError):
            for engine in engines:
                if engine not in self._reports_health and (config := await triton.config(engine)):
                    self._reports_health[engine] = reports_health(config)
                if self._reports_health.get(engine) and await engine_has_died(triton, engine):
                    log.warning("%s on %s has died, and is loaded again.", engine, triton.address)
                    async with self.holding(engine):
                        await triton.unload(engine)
                        self._hand_over((engine,))

    def _hand_over(self, models: tuple[str, ...]) -> None:
        """Holds the models and their folders until their adapters have had time to load them."""
        self._held.update(models)
        self._handovers.add(handover := spawn(self._release_later(models)))
        handover.add_done_callback(self._handovers.discard)

    async def _release_later(self, models: tuple[str, ...]) -> None:
        await asyncio.sleep(_HANDOVER_SECONDS)
        await self._release(models)

    async def _release(self, models: tuple[str, ...]) -> None:
        async with self._evicting:
            self._held -= Counter(models)
        self.wake()

    async def _run(self) -> None:
        is_first = True
        while await self._woken.wait():
            self._woken.clear()
            try:
                if is_first and await self._server.triton.is_loaded(READINESS_MODEL):
                    await asyncio.sleep(_HANDOVER_SECONDS)
                is_first = False
                await self._evict()
            except TritonLoraError as error:
                log.info("Cannot evict from %s yet: %s", self._server.triton.address, error)
                await asyncio.sleep(_RETRY_SECONDS)
                self.wake()

    async def _evict(self) -> None:
        async with self._evicting:
            loaded = await self._unload_spare()
            kept = folders_to_keep(loaded, self._held.keys())
            if kept is not None and (sidecar := self._server.sidecar):
                await sidecar.keep_only(kept)

    async def _unload_spare(self) -> set[str]:
        """Returns what stays loaded."""
        triton = self._server.triton
        loaded = set(await triton.request_counts())
        held = set(self._held)
        is_ours = READINESS_MODEL in loaded or self._server.has_control
        if not (is_ours and unheld_shared(loaded, held)):
            return loaded
        known, self._called = self._called, {}
        for revision in (each for each in loaded if adapter_of(each) != each):
            if revision in known:
                self._called[revision] = known[revision]
            elif config := await triton.config(revision):
                self._called[revision] = called_by(config)
        spare = spare_models(loaded, held, self._called)
        for model in spare:
            # Without a sidecar, Triton may serve models of the user's own.
            if self._server.sidecar or is_managed(await triton.config(model) or {}):
                await triton.unload(model)
        return loaded - spare
