"""One attempt to load on an unready Triton all that the record gives its pod."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from triton_lora.decide.actions import ModelRef
from triton_lora.decide.deletion import models_to_unload
from triton_lora.errors import Refusal, StoreError, TritonLoraError
from triton_lora.identity.names import READINESS_MODEL, adapter_of
from triton_lora.record.filling import Fill, Load, plan_fill
from triton_lora.record.format import PoolRecord, RecordedPod
from triton_lora.serving.alias import Alias
from triton_lora.serving.engines import SharedEngines
from triton_lora.serving.models import StaleModel
from triton_lora.serving.server import PARALLEL_LOADS
from triton_lora.serving.verification import stage
from triton_lora.sidecar.filling.models import is_kept, kept_model
from triton_lora.sidecar.filling.record_copy import RecordCopy
from triton_lora.sidecar.filling.surroundings import Surroundings
from triton_lora.tasks import together
from triton_lora.triton.client import Triton
from triton_lora.triton.config import alias_revision, alias_target, runs_on_cpu
from triton_lora.triton.errors import is_disconnection

log = logging.getLogger(__name__)

# While some load, others download or are probed. Each holds its probes, of up to 25 MB.
_AT_ONCE = 2 * PARALLEL_LOADS
_LONGEST_PAUSE_SECONDS = 60


class TakenOver(Exception):
    """The operator could not reach the sidecar, and has made Triton ready. It has traffic now."""


@dataclass
class Memory:
    """What outlasts an attempt."""

    loaded: set[str] = field(default_factory=set)
    """The adapters that this process has begun to load on this Triton."""
    refused: set[str] = field(default_factory=set)
    """Models that this Triton will never take. Each failed load can leak GPU memory."""
    failures: dict[str, tuple[int, float]] = field(default_factory=dict)
    """By model, the count and the time of the next try. Its load may be what restarts Triton."""

    def triton_restarted(self) -> None:
        self.loaded.clear()
        self.refused.clear()

    def is_due(self, model: str) -> bool:
        return model not in self.refused and self.failures.get(model, (0, 0))[1] <= time.monotonic()

    def failed(self, model: str, error: Exception) -> None:
        if isinstance(error, Refusal):
            self.refused.add(model)
        count = self.failures.get(model, (0, 0))[0] + (not isinstance(error, StoreError))
        self.failures[model] = count, time.monotonic() + min(2**count, _LONGEST_PAUSE_SECONDS)


class Attempt:
    has_control = True

    def __init__(
        self,
        pod: Surroundings,
        guess: RecordedPod,
        triton: Triton,
        copy: RecordCopy,
        memory: Memory,
        is_operator_waiting: Callable[[], bool],
    ) -> None:
        self.name, self.triton, self.sidecar = guess.name or pod.uid, triton, pod.folders
        self.engines = SharedEngines(self)
        self.load_slots = asyncio.Semaphore(PARALLEL_LOADS)
        self.is_refused = False
        """Triton has refused a model for good, as it does one that was built for another GPU."""
        self._pod, self._guess, self._copy, self._memory = pod, guess, copy, memory
        self._is_operator_waiting = is_operator_waiting
        self._is_store_down = False
        self._planned: tuple[PoolRecord, Fill] | None = None

    async def run(self) -> dict[str, str]:
        """Returns why each adapter is missing that the pod needs to be ready."""
        done: dict[str, ModelRef] = {}
        try:
            while True:
                fill = self._fill()
                serving = await self._clear(
                    fill, {n for n, e in fill.loads.items() if done.get(n) == e.model}
                )
                waiting = (name for name in fill.loads if name not in serving)
                await together(self._load_each(waiting, fill, serving) for _ in range(_AT_ONCE))
                await self._copy.read_store()
                if self._fill() == fill:
                    return await self._missing(fill, serving)
                done = {name: each.model for name, each in fill.loads.items() if name in serving}
        finally:
            self.engines.close()

    def _fill(self) -> Fill:
        record = self._copy.record
        assert record
        if self._planned is None or self._planned[0] is not record:
            known = (each for each in record.head.pods if each.uid == self._pod.uid)
            self._planned = record, plan_fill(record, next(known, self._guess))
        return self._planned[1]

    async def _clear(self, fill: Fill, serving: set[str]) -> set[str]:
        """Unloads what should not be there. Returns the adapters that need no load."""
        loaded = await self.triton.request_counts()
        if READINESS_MODEL in loaded:
            raise TakenOver
        serving &= loaded.keys()
        ours = set(map(adapter_of, loaded)) & {*fill.loads, *self._memory.loaded}
        for name in sorted(ours - serving):
            config = await self.triton.config(name) if name in loaded else None
            load, target = fill.loads.get(name), alias_target(config) if config else None
            if config and target is None:
                continue
            wanted = load and (load.model.name, load.model.revision.id)
            is_right = config is not None and wanted == (target, alias_revision(config))
            # A placed adapter has traffic here already, so only the operator may take it away.
            recorded = self._copy.record and self._copy.record.adapters.get(name)
            if is_right or (target and recorded and recorded.placement is not None):
                serving.add(name)
                continue
            for model in models_to_unload(name, loaded, is_name_foreign=False):
                if not (load and model == load.model.name):
                    await self.triton.unload(model)
        return serving

    async def _load_each(self, names: Iterator[str], fill: Fill, serving: set[str]) -> None:
        for name in names:
            load = fill.loads[name]
            # The operator has its own count of a broken adapter's tries.
            is_left = load.served.broken and self._is_operator_waiting()
            is_left = is_left or (self._is_store_down and not is_kept(self._pod, load.model))
            if is_left or not self._memory.is_due(load.model.name):
                continue
            try:
                if await self._load(name, load):
                    serving.add(name)
            except (TritonLoraError, StaleModel) as error:
                log.warning("Cannot load %s: %s", name, str(error) or "it has left the store.")
                self._memory.failed(load.model.name, error)
                self._is_store_down |= isinstance(error, StoreError)
                if is_disconnection(error):
                    raise

    async def _load(self, name: str, load: Load) -> bool:
        """Returns False if the record has changed for this adapter meanwhile."""

        def is_wanted() -> bool:
            latest = self._fill().loads.get(name)
            return latest is not None and latest.model == load.model

        if not is_wanted():
            return False
        self._memory.loaded.add(name)
        store = await kept_model(self._pod, load.model)
        await stage(self, store, load.model)
        if not is_wanted():
            return False
        await Alias(self, name, asyncio.Lock(), load.served.parts).switch(store, load.model)
        self._memory.failures.pop(load.model.name, None)
        log.info("%s answers with %s", name, load.model.name)
        return True

    async def _missing(self, fill: Fill, serving: Collection[str]) -> dict[str, str]:
        required = {name: each for name, each in fill.loads.items() if each.is_required}
        failed = {name: each for name, each in required.items() if name not in serving}
        self.is_refused = any(each.model.name in self._memory.refused for each in failed.values())
        missing = {**fill.missing, **dict.fromkeys(failed, "it has failed to load")}
        for name, load in required.items() if self._guess.asks_for_gpu and not missing else ():
            if not load.model.generates_text:
                computing = load.model.build.engine.model if load.model.build.engine else None
                if runs_on_cpu(await self.triton.config(computing or load.model.name) or {}):
                    return {name: "Triton has found no GPU, and runs it on the CPU"}
                break
        return missing
