"""Which pool gets a pod or a store that several ask for. Whoever has it keeps it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from triton_lora.api.addresses import parse_address
from triton_lora.api.conditions import STALLED
from triton_lora.api.pool import StorePlace, TritonPool

POD_TAKEN = "PodTaken"
STORE_TAKEN = "StoreTaken"
TAKEN = "Taken"


@dataclass(frozen=True)
class PoolHoldings:
    """A pool, with what it holds and what it was denied."""

    pool: TritonPool
    pods: frozenset[str] = frozenset()
    lost_pods: frozenset[str] = frozenset()
    store: StorePlace | None = None
    lost_store: bool = False

    @property
    def holds_store(self) -> bool:
        return self.store == place_of(self.pool)

    @property
    def rank(self) -> tuple[bool, float, str, str]:
        """Decides who gets a pod or a store that nobody holds. The lowest wins."""
        metadata = self.pool.metadata
        created = metadata.creation_timestamp.timestamp() if metadata.creation_timestamp else 0
        in_conflict = bool(self.lost_pods) or self.lost_store
        return in_conflict, created, metadata.namespace, metadata.name


def holdings_of(pool: TritonPool) -> PoolHoldings:
    """Reads the pool's holdings from its status, which survives a restart."""
    replicas, stalled = pool.status.replicas, pool.status.condition(STALLED)
    return PoolHoldings(
        pool,
        pods=frozenset(each.pod for each in replicas if each.state != TAKEN),
        lost_pods=frozenset(each.pod for each in replicas if each.state == TAKEN),
        store=pool.status.store,
        lost_store=stalled is not None and stalled.reason == STORE_TAKEN,
    )


def place_of(pool: TritonPool) -> StorePlace:
    store = pool.spec.store
    endpoint = store.endpoint and store.endpoint.rstrip("/").lower()
    return StorePlace(uri=store.uri.rstrip("/"), endpoint=endpoint)


def pod_owner(
    pod: str, labels: Mapping[str, str], asker: PoolHoldings, neighbours: Iterable[PoolHoldings]
) -> PoolHoldings:
    rivals = (each for each in neighbours if each.pool.spec.selector.matches(labels))
    return min((asker, *rivals), key=lambda each: (pod not in each.pods, each.rank))


def is_selected(labels: Mapping[str, str], pools: Iterable[PoolHoldings]) -> bool:
    return any(each.pool.spec.selector.matches(labels) for each in pools)


def store_rivals(asker: PoolHoldings, others: Iterable[PoolHoldings]) -> list[PoolHoldings]:
    """Returns the pools with an overlapping prefix and a better right to it, the best first."""

    def precedence(holdings: PoolHoldings) -> tuple[bool, tuple[bool, float, str, str]]:
        return not holdings.holds_store, holdings.rank

    rivals = (
        each
        for each in others
        if _overlap(each.pool, asker.pool)
        and not each.lost_store
        and precedence(each) < precedence(asker)
    )
    return sorted(rivals, key=precedence)


def store_taken(asker: TritonPool, owner: TritonPool) -> str:
    mine, theirs = place_of(asker).uri, place_of(owner).uri
    place = mine if mine == theirs else f"{mine} overlaps {theirs}, which"
    return (
        f"{place} is the store of the TritonPool {owner.namespace}/{owner.name}. Give this pool "
        "a prefix of its own in spec.store.uri, or delete one of the pools."
    )


def _overlap(one: TritonPool, other: TritonPool) -> bool:
    first, second = parse_address(one.spec.store.uri), parse_address(other.spec.store.uri)
    return first.is_within(second) or second.is_within(first)
