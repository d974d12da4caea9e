"""The work queue: one reconcile for each object at a time, however many events ask for it."""

import asyncio
import logging
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container
from typing import NamedTuple

from triton_lora.api.resource import Resource
from triton_lora.controller import metrics
from triton_lora.controller.runtime.health import Health
from triton_lora.errors import Outage
from triton_lora.kube.client import Conflict

log = logging.getLogger(__name__)

# A stale read can hide a change, so every object is reconciled this often.
RESYNC_SECONDS = 600.0
# A resync takes about 30 ms of CPU, so at this pace resyncs take at most 1.5% of a core.
_SECONDS_BETWEEN_RESYNCS = 2.0
# No event reports a Job that gets no pod, or the end of a halt of rebuilds.
BUSY_RESYNC_SECONDS = 20.0

_WORKERS = 32
# Slow work runs in the background, so a reconcile that takes this long is stuck.
_RECONCILE_SECONDS = 120.0
# A reconcile that survives its cancellation blocks its worker and its object for good.
_STUCK_SECONDS = 2 * _RECONCILE_SECONDS
_LONGEST_BACKOFF_SECONDS = 30.0
_LONGEST_NUDGE_SECONDS = 10.0


class Key(NamedTuple):
    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"


def key_of(resource: Resource) -> Key:
    return Key(resource.kind, resource.namespace, resource.name)


Reconcile = Callable[[Key], Awaitable[float | None]]
"""Returns the seconds until the next reconcile, or None once the object is gone."""


class WorkQueue:
    def __init__(self, health: Health | None = None) -> None:
        self._health = health or Health()
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._keys: set[Key] = set()
        self._pending: dict[Key, float] = {}
        """When each queued key was first woken."""
        self._running: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._awaited: defaultdict[Key, set[asyncio.Task[None]]] = defaultdict(set)
        self._nudges: dict[Key, asyncio.TimerHandle] = {}
        self._failures: dict[Key, int] = {}
        self._dependents: defaultdict[Key, set[Key]] = defaultdict(set)
        self._dependencies: defaultdict[Key, set[Key]] = defaultdict(set)

    @property
    def resync_seconds(self) -> float:
        return max(RESYNC_SECONDS, len(self._keys) * _SECONDS_BETWEEN_RESYNCS)

    def wake(self, key: Key) -> None:
        self._keys.add(key)
        if key not in self._pending:
            self._pending[key] = time.monotonic()
            if key not in self._running:
                self._ready.put_nowait(key)

    def nudge(self, key: Key) -> None:
        """Wakes the key. Under load it first waits, up to 10 s, for the key's running actions."""
        if len(self._awaited) <= _WORKERS or key not in self._awaited:
            self.wake(key)
        elif key not in self._nudges:
            loop = asyncio.get_running_loop()
            self._nudges[key] = loop.call_later(_LONGEST_NUDGE_SECONDS, self.wake, key)

    def nudge_after(self, key: Key, task: asyncio.Task[None]) -> None:
        def ended(_: object) -> None:
            self._awaited[key].remove(task)
            if not self._awaited[key]:
                del self._awaited[key]
            self.nudge(key)

        self._awaited[key].add(task)
        task.add_done_callback(ended)

    def depend(self, key: Key, on: Key) -> None:
        """Wakes `key` when `on` changes, until its next reconcile. Call it before reading `on`."""
        self._dependents[on].add(key)
        self._dependencies[key].add(on)

    def wake_dependents(self, of: Key, but: Container[Key] = ()) -> None:
        # Sorted, since a set's order differs from one process to the next.
        for key in sorted(self._dependents.get(of, ())):
            if key not in but:
                self.wake(key)

    async def run(self, reconcile: Reconcile) -> None:
        metrics.QUEUE_DEPTH.set_function(lambda: len(self._pending))
        metrics.QUEUE_RUNNING.set_function(lambda: len(self._running))
        async with asyncio.TaskGroup() as workers:
            for _ in range(_WORKERS):
                workers.create_task(self._work(reconcile))

    async def _work(self, reconcile: Reconcile) -> None:
        while True:
            key = await self._ready.get()
            metrics.QUEUE_WAIT.observe(time.monotonic() - self._pending.pop(key))
            self._running.add(key)
            self._forget(key)
            self._health.expect(key, _STUCK_SECONDS, f"The reconcile of {key} is stuck.")
            with metrics.RECONCILE_SECONDS.labels(key.kind).time():
                delay = await self._attempt(reconcile, key)
            self._health.forget(key)
            self._running.discard(key)
            if key in self._pending:
                self._ready.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.wake, key)
            else:
                self._keys.discard(key)

    def _forget(self, key: Key) -> None:
        for timers in (self._timers, self._nudges):
            if timer := timers.pop(key, None):
                timer.cancel()
        for dependency in self._dependencies.pop(key, ()):
            self._dependents[dependency].discard(key)
            if not self._dependents[dependency]:
                del self._dependents[dependency]

    async def _attempt(self, reconcile: Reconcile, key: Key) -> float | None:
        try:
            async with asyncio.timeout(_RECONCILE_SECONDS):
                delay = await reconcile(key)
        except Conflict:
            result = "conflict"
            log.debug("%s changed during its reconcile", key)
        except Outage as error:
            result = "outage"
            log.warning("%s: %s", key, error)
        except (Exception, asyncio.CancelledError):
            # A cancellation that is not the worker's own would leave the key running for ever.
            if (worker := asyncio.current_task()) and worker.cancelling():
                raise
            result = "failed"
            log.exception("%s: the reconcile failed", key)
        else:
            metrics.RECONCILES.labels(key.kind, "succeeded").inc()
            self._failures.pop(key, None)
            return delay
        metrics.RECONCILES.labels(key.kind, result).inc()
        failures = self._failures[key] = self._failures.get(key, 0) + 1
        return min(0.05 * 2.0 ** min(failures, 10), _LONGEST_BACKOFF_SECONDS)


def jittered(seconds: float) -> float:
    """Spreads the resyncs of objects that were created together."""
    return seconds * random.uniform(0.8, 1.2)
