"""What each adapter claims of a pool's memory, so that two passes cannot take the same room."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from triton_lora.api.adapter import LoraAdapter
from triton_lora.decide.claims import claims_in
from triton_lora.decide.observation import Claim, Claims


@dataclass
class _Total:
    """The claims on one pod, in a form that one of them can be taken out of again."""

    claims: int = 0
    steady: int = 0
    peak: int = 0
    short: int = 0
    engines: Counter[tuple[str, int]] = field(default_factory=Counter)

    def add(self, claim: Claim, times: int) -> None:
        self.claims += times
        self.steady += times * claim.steady
        self.peak += times * claim.peak
        self.short += times * claim.short
        if claim.engines:
            self.engines += Counter(dict.fromkeys(claim.engines.items(), times))

    def as_claim(self) -> Claim:
        claim = Claim(self.steady, self.peak, self.short > 0)
        # Where adapters differ on an engine's size, the largest counts.
        return claim.with_engines(dict(sorted(self.engines))) if self.engines else claim


class Ledger:
    """It keeps running totals, so that a pass costs the same however many adapters there are."""

    def __init__(self, wake: Callable[[str], None]) -> None:
        self._wake = wake
        self._claims: dict[str, Claims] = {}
        self._totals: defaultdict[str, _Total] = defaultdict(_Total)
        self._unreadying = 0
        self._waiting: dict[str, None] = {}
        """In the order in which they began to."""

    def restore(self, adapters: Iterable[LoraAdapter]) -> None:
        for name in list(self._claims):
            self._put(name, Claims())
        for each in adapters:
            self._put(each.name, claims_in(each.status))

    def others(self, adapter: str) -> Claims:
        own = self._claims.get(adapter, Claims())
        self._add(own, -1)
        by_pod = {pod: total.as_claim() for pod, total in self._totals.items()}
        others = Claims(by_pod, unreadies=self._unreadying > 0)
        self._add(own, 1)
        return others

    def record(self, adapter: str, claims: Claims) -> None:
        if self._claims.get(adapter, Claims()) == claims:
            return
        self._put(adapter, claims)
        short = {pod for pod, claim in claims.by_pod.items() if claim.short}
        for name in (*self._waiting, *(self._could_give(short) if short else ())):
            if name != adapter:
                self._wake(name)

    def forget(self, adapter: str) -> None:
        self.record(adapter, Claims())

    def _could_give(self, pods: set[str]) -> list[str]:
        return [
            name
            for name, claims in self._claims.items()
            if any(each.peak > each.steady for pod, each in claims.by_pod.items() if pod in pods)
        ]

    def _put(self, adapter: str, claims: Claims) -> None:
        self._add(self._claims.pop(adapter, Claims()), -1)
        self._add(claims, 1)
        if claims != Claims():
            self._claims[adapter] = claims
        if claims.waiting:
            self._waiting[adapter] = None
        else:
            self._waiting.pop(adapter, None)

    def _add(self, claims: Claims, times: int) -> None:
        self._unreadying += times * claims.unreadies
        for pod, claim in claims.by_pod.items():
            self._totals[pod].add(claim, times)
            if not self._totals[pod].claims:
                del self._totals[pod]
