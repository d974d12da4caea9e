"""Lets the adapters of a base start Jobs one at a time, and wakes them as slots come free."""

import asyncio
from collections.abc import Collection, Sequence
from weakref import WeakValueDictionary

from triton_lora.api.adapter import AdapterStatus, LoraAdapter
from triton_lora.controller.runtime.queue import Key, WorkQueue
from triton_lora.decide.actions import RunJob
from triton_lora.decide.build.job_status import job_end
from triton_lora.decide.build.waves import throttle
from triton_lora.decide.observation import Wave
from triton_lora.identity.labels import BASE_LABEL, JOB_LABEL
from triton_lora.kube.client import JOBS, Kind, Kube

Lane = tuple[str, str, str]
"""A namespace, a BaseModel and a step."""

_SIBLINGS_SECONDS = 10.0


class Slots:
    def __init__(self, kube: Kube, queue: WorkQueue) -> None:
        self._kube = kube
        self._queue = queue
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._lines: dict[Lane, dict[Key, bool]] = {}
        self._siblings: dict[tuple[str, str], list[LoraAdapter]] = {}
        """A short-lived cache of each base's adapters. It may delay a Job, but never starts one."""

    def turn(self, namespace: str, base: str) -> asyncio.Lock:
        """Returns the lock to hold from counting the running Jobs until the new ones exist."""
        return self._locks.setdefault((namespace, base), asyncio.Lock())

    async def observe(
        self, namespace: str, base: str, wanted: Sequence[RunJob], status: AdapterStatus
    ) -> Wave:
        jobs = await self._kube.list(JOBS, namespace, f"{BASE_LABEL}={base}", "status.successful=0")
        running = {
            job["metadata"]["name"]: job["metadata"]["labels"][JOB_LABEL]
            for job in jobs
            if not (job_end(job) or job["metadata"].get("deletionTimestamp"))
        }
        if not any(run.rebuilds for run in wanted):
            return Wave(running, [])
        key = (namespace, base)
        # Try the cache first, or a thousand waiting adapters would each list all the others.
        wave = Wave(running, self._siblings.get(key, []))
        if all(run.name in running for run in throttle(wanted, status, wave).jobs):
            return wave
        siblings = [
            LoraAdapter.model_validate(each)
            async for page in self._kube.pages(Kind.of(LoraAdapter), namespace)
            for each in page
            if each["spec"]["baseModel"] == base
        ]
        self._siblings[key] = siblings
        asyncio.get_running_loop().call_later(_SIBLINGS_SECONDS, self._siblings.pop, key, None)
        return Wave(running, siblings)

    def wait_in(self, key: Key, lanes: Collection[Lane], urgent: bool) -> None:
        """Queues the adapter in these lanes, keeping its place, and takes it out of all others."""
        for lane in lanes:
            self._lines.setdefault(lane, {})[key] = urgent
        for lane, line in list(self._lines.items()):
            if key in line and lane not in lanes:
                del line[key]
                # It may have left a slot unused.
                self.wake_next(lane)

    def wake_next(self, lane: Lane) -> None:
        if line := self._lines.get(lane):
            self._queue.wake(max(line, key=line.__getitem__))
        else:
            self._lines.pop(lane, None)
