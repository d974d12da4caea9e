"""Each adapter's memory reservations in a pool, so that two cannot take the same memory."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from triton_lora.api.adapter import LoraAdapter
from triton_lora.decide.capacity.demand import Wait
from triton_lora.decide.capacity.memory import reservations_in
from triton_lora.decide.capacity.waiting import is_over
from triton_lora.decide.observation import Reservation, Reservations

_NOTHING = Reservation()


@dataclass
class _Total:
    """The sum of the reservations on one pod. Any of them can be subtracted again."""

    reservations: int = 0
    steady: int = 0
    peak: int = 0
    short: int = 0
    engines: Counter[tuple[str, int]] = field(default_factory=Counter)

    def add(self, reservation: Reservation, times: int) -> None:
        self.reservations += times
        self.steady += times * reservation.steady
        self.peak += times * reservation.peak
        self.short += times * reservation.short
        if reservation.engines:
            self.engines += Counter(dict.fromkeys(reservation.engines.items(), times))

    def as_claim(self) -> Reservation:
        reservation = Reservation(self.steady, self.peak, self.short > 0)
        # Where adapters differ on an engine's size, the largest counts.
        return reservation.with_engines(dict(sorted(self.engines))) if self.engines else reservation


class PoolReservations:
    """Keeps running totals, so that a reconcile costs the same with any number of adapters."""

    def __init__(self, wake: Callable[[str], None]) -> None:
        self._wake = wake
        self._reserved: dict[str, Reservations] = {}
        self._totals: defaultdict[str, _Total] = defaultdict(_Total)
        self._unreadying = 0
        self._waiting: dict[str, Wait] = {}
        """The adapters that wait for memory, oldest first."""
        self._woken: str | None = None
        """The one whose turn it is. What it leaves of the room decides who is woken next."""
        self._changed: set[str] = set()
        """The pods whose reservations have changed since no wait was last found to be over."""

    def restore(self, adapters: Iterable[LoraAdapter]) -> None:
        for name in list(self._reserved):
            self._put(name, Reservations())
        for each in adapters:
            self._put(each.name, reservations_in(each.status))

    def others(self, adapter: str) -> Reservations:
        own = self._reserved.get(adapter, Reservations())
        self._add(own, -1)
        by_pod = {pod: total.as_claim() for pod, total in self._totals.items()}
        others = Reservations(by_pod, unreadies=self._unreadying > 0)
        self._add(own, 1)
        return others

    def record(self, adapter: str, reservations: Reservations) -> None:
        before = self._reserved.get(adapter, Reservations())
        if before == reservations and adapter != self._woken:
            return
        self._put(adapter, reservations)
        # Where two were short already, every adapter has seen that another one is.
        short = {
            pod
            for pod, each in reservations.by_pod.items()
            if each.short > before.by_pod.get(pod, _NOTHING).short and self._totals[pod].short <= 2
        }
        for name in self._could_give(short) if short else ():
            if name != adapter:
                self._wake(name)
        if self._woken in (None, adapter):
            self._wake_next()

    @contextmanager
    def reconciling(self, adapter: str) -> Iterator[None]:
        """Passes the turn on if the adapter's reconcile ends without a record, as when it fails."""
        has_turn = self._woken == adapter
        try:
            yield
        finally:
            if has_turn and self._woken == adapter:
                # It keeps its place. Its next reconcile says again what it waits for.
                known = self._reserved.get(adapter, Reservations())
                self.record(adapter, replace(known, waiting=known.waiting and Wait()))

    def include(self, adapter: str, pod: str, loaded: Reservation) -> None:
        """Counts what a sidecar has loaded, until the adapter's next reconcile does."""
        known = self._reserved.get(adapter, Reservations())
        if pod not in known.by_pod:
            self._put(adapter, replace(known, by_pod={**known.by_pod, pod: loaded}))

    def forget(self, adapter: str) -> None:
        self.record(adapter, Reservations())

    def _wake_next(self) -> None:
        self._woken = next((name for name in self._waiting if self._is_due(name)), None)
        if self._woken:
            self._wake(self._woken)
        else:
            self._changed.clear()

    def _is_due(self, adapter: str) -> bool:
        own = self._reserved[adapter]
        unreadies = self._unreadying > own.unreadies
        return is_over(
            self._waiting[adapter], self._changed, partial(self._without, own), unreadies
        )

    def _without(self, own: Reservations, pod: str) -> Reservation:
        if (total := self._totals.get(pod)) is None:
            return _NOTHING
        if (reservation := own.by_pod.get(pod)) is None:
            return total.as_claim()
        total.add(reservation, -1)
        others = total.as_claim()
        total.add(reservation, 1)
        return others

    def _could_give(self, pods: set[str]) -> list[str]:
        return [
            name
            for name, reservations in self._reserved.items()
            if any(
                each.peak > each.steady for pod, each in reservations.by_pod.items() if pod in pods
            )
        ]

    def _put(self, adapter: str, reservations: Reservations) -> None:
        before = self._reserved.pop(adapter, Reservations())
        self._add(before, -1)
        self._add(reservations, 1)
        old, new = before.by_pod, reservations.by_pod
        self._changed.update(pod for pod in (*old, *new) if old.get(pod) != new.get(pod))
        if reservations != Reservations():
            self._reserved[adapter] = reservations
        if reservations.waiting:
            self._waiting[adapter] = reservations.waiting
        else:
            self._waiting.pop(adapter, None)

    def _add(self, reservations: Reservations, times: int) -> None:
        self._unreadying += times * reservations.unreadies
        for pod, reservation in reservations.by_pod.items():
            self._totals[pod].add(reservation, times)
            if not self._totals[pod].reservations:
                del self._totals[pod]
