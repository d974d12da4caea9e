"""What a soak recorded, and the verdict on it. All times are on the monotonic clock."""

import bisect
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

MODES = ("Merged", "Runtime")
GATEWAY = "gateway"
TARGETS = ("operator", "sidecar", GATEWAY, "store")
ROUTES = ("HTTP", "gRPC", GATEWAY)


class Request(NamedTuple):
    adapter: str
    route: str
    pod: str
    sent_at: float
    ended_at: float
    version: str | None = None
    """The version whose answer it got, if any."""
    error: str | None = None


@dataclass
class Change:
    version: str
    requested_at: float
    ready_at: float = math.inf


@dataclass
class Kill:
    target: str
    pod: str
    at: float
    recovered_at: float = math.inf


@dataclass
class Tally:
    requests: list[Request] = field(default_factory=list)
    changes: dict[str, list[Change]] = field(default_factory=lambda: defaultdict(list))
    """By adapter, oldest first. The first was Ready before any request."""
    kills: list[Kill] = field(default_factory=list)
    swaps: Counter[str] = field(default_factory=Counter)
    """By mode."""
    stuck: list[str] = field(default_factory=list)
    """What did not get Ready, or did not finish."""
    _serving: dict[tuple[str, str], str] = field(default_factory=dict)

    def confirm(self, mode: str, requests: Sequence[Request]) -> None:
        """Counts a swap for each replica whose clients all went over to the requested version."""
        for adapter, pod in {(each.adapter, each.pod) for each in requests}:
            wanted = self.changes[adapter][-1].version
            if all(each.version == wanted for each in requests if each.pod == pod):
                self.swaps[mode] += self._serving.get((adapter, pod), wanted) != wanted
                self._serving[adapter, pod] = wanted

    def allowed(self, request: Request) -> list[str]:
        """Returns the version that was Ready when it was sent, and those requested since."""
        changes = self.changes[request.adapter]
        ready = bisect.bisect(changes, request.sent_at, key=lambda each: each.ready_at)
        requested = bisect.bisect(changes, request.ended_at, key=lambda each: each.requested_at)
        return [each.version for each in changes[ready - 1 : requested]]

    def is_excused(self, request: Request) -> bool:
        """Whether its pod was down. The gateway can avoid a replica, so that is no excuse."""
        return any(kill.pod == request.pod for kill in self._kills_during(request))

    def wrong(self) -> list[Request]:
        return [e for e in self.requests if e.error is None and e.version not in self.allowed(e)]

    def failed(self, *, excused: bool) -> list[Request]:
        return [e for e in self.requests if e.error is not None and self.is_excused(e) == excused]

    def problems(self) -> Iterator[str]:
        """Yields each reason why the soak fails."""
        yield from self.stuck
        for each in self.wrong():
            given, allowed = each.version or "no version", " or ".join(self.allowed(each))
            yield self._described(each, f"answered as {given}, not as {allowed}")
        for each in self.failed(excused=False):
            yield self._described(each, f"failed with {each.error}")

    def table(self, loads: dict[str, int], minutes: float) -> str:
        kills = Counter(each.target for each in self.kills)
        answers = Counter(each.route for each in self.requests if each.error is None)
        rows = {
            **{f"Swaps, {mode}": self.swaps[mode] for mode in MODES},
            **{f"Loads, {mode}": loads[mode] for mode in MODES},
            **{f"Kills, {target}": kills[target] for target in TARGETS},
            **{f"Answers, {route}": answers[route] for route in ROUTES},
            "Failed on a pod that was hit": len(self.failed(excused=True)),
            "Failed otherwise": len(self.failed(excused=False)),
            "Wrong": len(self.wrong()),
            "Minutes": round(minutes, 1),
        }
        lines = (f"| {title} | {number:,} |" for title, number in rows.items())
        return "\n".join(("| | Count |", "|---|---|", *lines))

    def _kills_during(self, request: Request) -> list[Kill]:
        return [
            e for e in self.kills if e.at <= request.ended_at and request.sent_at <= e.recovered_at
        ]

    def _described(self, request: Request, outcome: str) -> str:
        """Gives the time in UTC, as the pods' logs do."""
        sent = time.time() - time.monotonic() + request.sent_at
        stamp = f"{time.strftime('%H:%M:%S', time.gmtime(sent))}.{int(sent % 1 * 1000):03}"
        down = ", ".join(f"{e.target} in {e.pod}" for e in self._kills_during(request))
        return (
            f"{stamp} {request.adapter}, {request.route} to {request.pod}: {outcome}, "
            f"after {request.ended_at - request.sent_at:.2f} s. Down: {down or 'nothing'}."
        )
