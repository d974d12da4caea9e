"""What lies between a process and the servers. Every fault of a single call is injected here."""

import asyncio
from collections import Counter
from contextvars import Context, ContextVar
from hashlib import blake2b
from inspect import isawaitable
from typing import Literal, NamedTuple

from tests.simulation.stand_ins.clock import seconds, start

CURRENT = ContextVar("process", default=None)

Mishap = Literal["crash-before", "crash-during", "crash-after", "refused", "unanswered"]


class Trap(NamedTuple):
    effect: int
    """Counted from 0, among all side effects since the trap was set."""
    mishap: Mishap


class Unreachable(Exception):
    pass


class Process:
    def __init__(self, name):
        self.name = name
        self.alive = True
        self.tasks = {}
        self._context = Context()
        self._context.run(CURRENT.set, self)

    def run(self, work):
        return start(work, self._context.copy())

    def kill(self):
        """Its `finally` blocks still run, but none of their calls leaves it."""
        self.alive = False
        for task in list(self.tasks):
            task.cancel()

    async def reap(self):
        while self.tasks:
            self.kill()
            await asyncio.sleep(0)


def owned_task(loop, work, context=None):
    """The loop's task factory."""
    task = asyncio.Task(work, loop=loop, context=context)
    if process := (CURRENT.get() if context is None else context.get(CURRENT)):
        process.tasks[task] = None
        task.add_done_callback(process.tasks.pop)
    return task


class Network:
    def __init__(self, seed):
        self.trace = []
        self.effects = []
        """Of the operator and the sidecars, since the last trap was set."""
        self.last_effect_at = 0.0
        self._seed = seed
        self._rolls = Counter()
        self._spells = {}
        self._trap = None

    def roll(self, *subject):
        """From 0 to 1. It does not depend on what else has been rolled for, or in which order."""
        self._rolls[subject] += 1
        digest = blake2b(repr((self._seed, subject, self._rolls[subject])).encode(), digest_size=4)
        return int.from_bytes(digest.digest()) / 2**32

    def note(self, text):
        self.trace.append(f"{seconds():9.3f} {text}")

    def begin(self, spell, duration):
        self._spells[spell] = max(self._spells.get(spell, 0), seconds() + duration)

    def has(self, spell):
        """Such as `store down`: histories.py has them all."""
        return self._spells.get(spell, 0) > seconds()

    def has_had(self, *spells):
        return any(each in self._spells for each in spells)

    @property
    def calm_at(self):
        return max(self._spells.values(), default=0)

    def set_trap(self, trap):
        self.effects, self._trap = [], trap

    async def call(self, server, what, perform, is_effect):
        """Once it is sent, `perform` runs whatever becomes of the caller."""
        process, mishap = CURRENT.get(), None
        if not process.alive:
            await asyncio.Future()
        if is_effect and process.name.startswith("sidecar"):
            mishap = self._count(f"{server}, by its sidecar: {what}")
        if process.name == "operator":
            if is_effect:
                mishap = self._count(f"{server}: {what}")
            if not mishap and self.has(f"{server} flaky") and self.roll("flaky", what) < 0.2:
                mishap = "refused" if self.roll("half", what) < 0.5 else "unanswered"
        if mishap in ("crash-before", "crash-during"):
            process.kill()
        if mishap == "crash-before":
            await asyncio.Future()
        trip = self._trip(process, server, what, perform, is_effect, mishap)
        return await asyncio.shield(start(trip, Context()))

    def _count(self, effect):
        trap, number = self._trap, len(self.effects)
        self.effects.append(effect)
        self.last_effect_at = seconds()
        if trap and trap.effect == number:
            self.note(f"! {trap.mishap}: {effect}")
            return trap.mishap
        return None

    async def _trip(self, process, server, what, perform, is_effect, mishap):
        delay = self.roll(process.name, server, what)
        is_slow = self.has(f"{server} slow")
        await asyncio.sleep(0.001 + delay * (0.4 if is_slow else 0.01))
        if mishap == "refused" or self.has(f"{server} down"):
            raise Unreachable
        try:
            if is_effect:
                self.note(f"{process.name} > {server}: {what}")
            result = perform()
            return await result if isawaitable(result) else result
        finally:
            if mishap == "crash-after":
                process.kill()
            # So what was read is stale by the time it arrives.
            await asyncio.sleep(3 * self.roll("back", server, what) ** 3 if is_slow else 0.001)
            if mishap == "unanswered":
                raise Unreachable
