"""Lets the adapters of a base start Jobs one at a time, and wakes them as slots come free."""

import asyncio
from collections.abc import Collection, Sequence
from weakref import WeakValueDictionary

from triton_lora.api.adapter import LoraAdapter
from triton_lora.clients.kube import JOBS, Kind, Kube
from triton_lora.controller.labels import BASE_LABEL, JOB_LABEL
from triton_lora.controller.queue import Key, WorkQueue
from triton_lora.decide.actions import RunJob
from triton_lora.decide.job_reading import job_end
from triton_lora.decide.observation import Wave

Lane = tuple[str, str, str]
"""A namespace, a BaseModel and a step."""


class Slots:
    def __init__(self, kube: Kube, queue: WorkQueue) -> None:
        self._kube = kube
        self._queue = queue
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._lines: dict[Lane, dict[Key, bool]] = {}

    def turn(self, namespace: str, base: str) -> asyncio.Lock:
        """Held from counting the Jobs until the new ones exist."""
        return self._locks.setdefault((namespace, base), asyncio.Lock())

    async def observe(self, namespace: str, base: str, wanted: Sequence[RunJob]) -> Wave:
        jobs = await self._kube.list(JOBS, namespace, f"{BASE_LABEL}={base}", "status.successful=0")
        running = {
            job["metadata"]["name"]: job["metadata"]["labels"][JOB_LABEL]
            for job in jobs
            if not (job_end(job) or job["metadata"].get("deletionTimestamp"))
        }
        rebuilding = any(run.rebuilds for run in wanted)
        found = await self._kube.list(Kind.of(LoraAdapter), namespace) if rebuilding else []
        siblings = (each for each in found if each["spec"]["baseModel"] == base)
        return Wave(running, [LoraAdapter.model_validate(each) for each in siblings])

    def line_up(self, key: Key, lanes: Collection[Lane], urgent: bool) -> None:
        """The adapter now waits in these lanes, where it keeps its place, and in no other."""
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
