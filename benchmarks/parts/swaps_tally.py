"""What became of the requests to one model while its revisions were switched."""

import bisect
import math
from collections.abc import Sequence

from tests.e2e.cluster import Version
from triton_lora.sandbox.traffic import PROTOCOLS, WRONG_ANSWER, Traffic

HEADER = (
    "| Method | Switches | Answers, HTTP | Answers, gRPC | Failed | Wrong |\n" + "|---" * 6 + "|"
)


class Tally:
    def __init__(self, traffic: Traffic) -> None:
        self.traffic = traffic
        self.switches = 0
        self._changes: list[tuple[float, float, str]] = []

    def confirm(self, version: Version, span: tuple[float, float], replicas: int) -> None:
        """`span` ends when the change was reported done. It counts once each client has seen it."""
        self._changes.append((*span, version.name))
        if self.traffic.await_only(version.name):
            self.switches += replicas

    @property
    def sent(self) -> int:
        return len(self.traffic.exchanges) + len(self.traffic.failures)

    @property
    def failed(self) -> int:
        return sum(WRONG_ANSWER not in each for each in self.traffic.failures)

    @property
    def wrong(self) -> int:
        """Counts answers of no revision, and those of an old one between two changes."""
        starts, ends = ([each[side] for each in self._changes] for side in (0, 1))
        starts.append(math.inf)
        stale = 0
        for sent_at, seconds, revision in self.traffic.exchanges:
            done = bisect.bisect(ends, sent_at)
            if done and sent_at + seconds < starts[done]:
                stale += revision != self._changes[done - 1][2]
        return stale + len(self.traffic.failures) - self.failed

    @staticmethod
    def row(title: str, tallies: Sequence["Tally"]) -> str:
        answers = [(key[0], n) for each in tallies for key, n in each.traffic.answers.items()]
        numbers = [
            sum(each.switches for each in tallies),
            *(sum(n for used, n in answers if used == protocol) for protocol in PROTOCOLS),
            sum(each.failed for each in tallies),
            sum(each.wrong for each in tallies),
        ]
        return f"| {title} | {' | '.join(f'{each:,}' for each in numbers)} |"
