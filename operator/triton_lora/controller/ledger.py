"""What each adapter claims of a pool's memory, so that two passes cannot take the same room."""

from collections.abc import Callable, Iterable

from triton_lora.api.adapter import LoraAdapter
from triton_lora.decide.claims import claims_in, sum_of
from triton_lora.decide.observation import Claims


class Ledger:
    def __init__(self, wake: Callable[[str], None]) -> None:
        self._wake = wake
        self._claims: dict[str, Claims] = {}

    def restore(self, adapters: Iterable[LoraAdapter]) -> None:
        self._claims = {each.name: claims_in(each.status) for each in adapters}

    def others(self, adapter: str) -> Claims:
        return sum_of(claims for name, claims in self._claims.items() if name != adapter)

    def record(self, adapter: str, claims: Claims) -> None:
        if self._claims.get(adapter, Claims()) == claims:
            return
        self._claims[adapter] = claims
        short = {pod for pod, claim in claims.by_pod.items() if claim.short}
        for name, other in self._claims.items():
            could_give = (c.peak > c.steady for pod, c in other.by_pod.items() if pod in short)
            if name != adapter and (other.waiting or any(could_give)):
                self._wake(name)

    def forget(self, adapter: str) -> None:
        self.record(adapter, Claims())
        self._claims.pop(adapter, None)
