"""Keeps pulls from filling the volume, for which a kubelet would evict the whole pod."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from triton_lora.errors import Outage
from triton_lora.sidecar.repository import Repository

# A kubelet counts whole blocks, and folders too.
_USABLE_SHARE = 0.98


@dataclass
class Reservation:
    size: int
    written: int = 0


class Room:
    def __init__(self, repository: Repository, limit: int | None) -> None:
        """A volume's `sizeLimit` does not show in its file system, so it has to be told."""
        self._repository = repository
        self._limit = None if limit is None else int(limit * _USABLE_SHARE)
        self._reserved: dict[str, Reservation] = {}
        self._lock = threading.Lock()

    @contextmanager
    def reserved(self, model: str, size: int) -> Iterator[Reservation]:
        with self._lock:
            if size > (left := self._left()):
                raise repository_full(f"{model} takes {size:,} bytes, and {left:,} are left")
            reservation = self._reserved[model] = Reservation(size)
        try:
            yield reservation
        finally:
            with self._lock:
                del self._reserved[model]

    def _left(self) -> int:
        pulls, repository = self._reserved.values(), self._repository
        left = repository.free_bytes() - sum(each.size - each.written for each in pulls)
        if self._limit is not None:
            held = sum(map(repository.size_of, set(repository.models()) - set(self._reserved)))
            left = min(left, self._limit - held - sum(each.size for each in pulls))
        return max(left, 0)


def repository_full(cause: str) -> Outage:
    """No refusal, since room comes back when a revision is retired."""
    return Outage(
        "RepositoryFull",
        f"The local repository has no room: {cause}. Give the pods a larger volume, or place "
        "fewer adapters on each.",
    )
