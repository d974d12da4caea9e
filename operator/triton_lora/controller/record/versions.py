"""A pool's record in memory, and what has changed in it since any version that a sidecar has."""

import time
from collections.abc import Iterator, Mapping

from triton_lora.record.format import Head, PoolRecord, Served, record_bytes, text_of
from triton_lora.sidecar.protocol import LARGEST_MESSAGE, RecordUpdate

_PART_BYTES = LARGEST_MESSAGE // 2
_LONG_AGO = 1


class Versions:
    def __init__(self) -> None:
        self.head: Head | None = None
        self.served: dict[str, Served] = {}
        self.latest = self._first = _next_version(0)
        self._texts: dict[str, str] = {}
        self._changed: dict[str, int] = {}
        """The version in which each adapter last changed."""
        self._needed: dict[str | None, int] = {}
        """The last version that concerns each pod, and under None all pods."""
        self._earlier: dict[int, tuple[int, set[str]]] = {}
        """For an earlier process's version: one of ours, and the adapters in which they differ."""

    def to_bytes(self) -> bytes:
        assert self.head
        return record_bytes(self.latest, self.head, self._texts)

    def has_seen(self, name: str) -> bool:
        return name in self._changed

    def changed_in(self, name: str) -> int:
        return self._changed.get(name, _LONG_AGO)

    def set_head(self, head: Head) -> None:
        if head != self.head:
            self.head = head
            self._bump(None)

    def put(self, name: str, served: Served | None) -> bool:
        """Returns whether that is a change."""
        self._changed.setdefault(name, _LONG_AGO)
        if (before := self.served.get(name)) == served:
            return False
        places = [each.placement for each in (before, served) if each]
        pods = [None] if None in places else [pod for each in places for pod in each or ()]
        self._changed[name] = self._bump(*pods)
        if served:
            self.served[name], self._texts[name] = served, text_of(served)
        else:
            del self.served[name], self._texts[name]
        return True

    def go_on_from(self, earlier: PoolRecord) -> None:
        """Takes up an earlier process's record, so that only what differs is written and sent."""
        assert self.head
        self.head = self.head.replace(pods=self.head.pods or earlier.head.pods)
        names = {*self.served, *earlier.adapters}
        differing = {each for each in names if self.served.get(each) != earlier.adapters.get(each)}
        if not differing and self.head == earlier.head:
            self.latest, self._needed = earlier.version, {None: earlier.version}
            self._changed = dict.fromkeys(self._changed, _LONG_AGO)
            self._first = _next_version(earlier.version)
        elif earlier.version > self.latest:
            # Its clock has run ahead of ours.
            self.latest = earlier.version
            self._first = self._bump(None)
        self._earlier = {earlier.version: (self.latest, differing)}

    def is_enough(self, version: int, pod: str) -> bool:
        """Whether that version has all that concerns the pod."""
        needed = max(self._needed.get(each, 0) for each in (None, pod))
        return version >= needed and self._is_known(version)

    def updates(self, theirs: int | None) -> Iterator[RecordUpdate]:
        """Yields what a sidecar lacks. If its version is unknown, the one update only asks."""
        assert self.head
        since = self.latest if theirs is None else theirs
        ours, differing = self._earlier.get(since, (since, set[str]()))
        later = differing.union(name for name, each in self._changed.items() if each > ours)
        names = sorted(later if self._is_known(since) else self.served)
        parts = list(_in_parts({n: len(self._texts[n]) for n in names if n in self.served}))
        for number, part in enumerate(parts):
            yield RecordUpdate(
                since=since if self._is_known(since) else None,
                version=self.latest,
                head=self.head,
                adapters={name: self.served[name] for name in part},
                removed=[name for name in names if name not in self.served],
                part=number,
                more=number < len(parts) - 1,
            )

    def _is_known(self, version: int) -> bool:
        """An earlier process may have handed out a version that it never stored."""
        return self._first <= version <= self.latest or version in self._earlier

    def _bump(self, *pods: str | None) -> int:
        self.latest = _next_version(self.latest)
        self._needed = ({} if None in pods else self._needed) | dict.fromkeys(pods, self.latest)
        return self.latest


def _in_parts(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    part, total = list[str](), 0
    for name, size in sizes.items():
        if part and total + size > _PART_BYTES:
            yield part
            part, total = [], 0
        part.append(name)
        total += size
    yield part


def _next_version(version: int) -> int:
    """Microseconds, so that a new process goes on above the last one even without the store."""
    return max(version + 1, int(time.time() * 1e6))
