"""What an adapter asks of a pod's memory, in a form that can be checked without a reconcile."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Room = Literal["now", "later", "instead", "never"]
"""When a revision fits. `later`: once other adapters have unloaded their old revisions. `instead`:
only after the revision that serves is unloaded."""


class Demand(NamedTuple):
    """The bytes that a revision needs on a pod that has a budget, and has not loaded it."""

    pod: str
    budget: int
    own: int
    engine: str | None
    engine_bytes: int
    serving: int
    """The bytes of the revision that it replaces."""
    held_engines: Mapping[str, int]
    """The shared engines that the adapter has loaded there."""

    def room(self, steady: int, peak: int, engines: Container[str]) -> Room:
        """The arguments are what other adapters reserve, with `held_engines` included."""
        if self.engine in engines and not self.own:
            return "now"
        size = self.own + (0 if self.engine in engines else self.engine_bytes)
        both = self.serving + size
        if peak + both <= self.budget:
            return "now"
        if steady + both <= self.budget:
            return "later"
        if steady + size > self.budget:
            return "never"
        return "instead" if peak + size <= self.budget else "later"


class Goal(NamedTuple):
    """It is reached when each of the demands has one of these kinds of room."""

    demands: tuple[Demand, ...]
    rooms: frozenset[Room]


@dataclass(frozen=True)
class Wait:
    """Which changes of other adapters' reservations are worth a reconcile. Any one is enough."""

    goals: tuple[Goal, ...] = ()
    peaks: Mapping[str, int] = field(default_factory=dict)
    """The others' peak on each pod that ran out of memory. Any fall may have made room."""
    for_drain: bool = False
    """It waits until no other adapter keeps a pod unready."""
