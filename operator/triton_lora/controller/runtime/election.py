"""The Lease's rules. They use only this process's own monotonic clock, never another's timestamps.

The leader counts its term from before it sent a renewal, and the others count the Lease's duration
from after they saw that renewal. The term is a third shorter, so it ends first.
"""

from dataclasses import dataclass
from datetime import datetime

from triton_lora.api.model import Json


@dataclass
class Election:
    identity: str
    lease_seconds: int
    _seen: Json | None = None
    _seen_at: float = 0.0

    @property
    def term_seconds(self) -> float:
        return self.lease_seconds * 2 / 3

    @property
    def renew_seconds(self) -> float:
        return self.term_seconds / 5

    @property
    def holder(self) -> str:
        return str((self._seen or {}).get("holderIdentity") or "")

    def observe(self, spec: Json | None, now: float) -> None:
        """Records the Lease's spec. A deleted Lease still counts, as its holder may not know
        yet."""
        if spec is not None and spec != self._seen:
            self._seen, self._seen_at = spec, now

    def may_take(self, now: float) -> bool:
        # A holder with our own name is this pod's previous container, which has ended.
        if self.holder in ("", self.identity):
            return True
        duration = (self._seen or {}).get("leaseDurationSeconds") or self.lease_seconds
        return now >= self._seen_at + float(duration)

    def lease_spec(self, wall_time: datetime) -> Json:
        """Returns the spec to write. Its times only inform people and make each renewal differ."""
        stamp, seen = wall_time.strftime("%Y-%m-%dT%H:%M:%S.%fZ"), self._seen or {}
        ours = {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": self.lease_seconds,
            "renewTime": stamp,
        }
        if self.holder == self.identity:
            return seen | ours
        transitions = seen.get("leaseTransitions", 0) + 1 if seen else 0
        return ours | {"acquireTime": stamp, "leaseTransitions": transitions}
