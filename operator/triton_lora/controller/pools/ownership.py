"""Tracks which pods and which store each pool owns, and acquires a store for a pool."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from triton_lora.api.addresses import parse_address
from triton_lora.api.pool import TritonPool
from triton_lora.controller.pools.store_session import StoreSession
from triton_lora.decide.ownership import (
    STORE_TAKEN,
    PoolHoldings,
    holdings_of,
    place_of,
    store_rivals,
    store_taken,
)
from triton_lora.errors import Outage, Refusal, StoreError
from triton_lora.identity.layout import FORMAT_KEY, owner_key
from triton_lora.identity.manifests import Owner, Record
from triton_lora.kube.client import NAMESPACES, ApiError, Kind, Kube
from triton_lora.store.gc.collector import write_owner
from triton_lora.store.objects import AccessDenied


class PoolOwnership:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._installations: dict[str, str] = {}
        """The uid that identifies the cluster, by the pool's uid."""
        # Status lags a moment behind, in which two pools must not both win.
        self._latest: dict[tuple[str, str], PoolHoldings] = {}
        self._acquiring: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def of(self, pool: TritonPool) -> PoolHoldings:
        known = self._latest.get((pool.namespace, pool.name))
        same = known and known.pool.metadata.uid == pool.metadata.uid
        holdings = replace(known, pool=pool) if known and same else holdings_of(pool)
        # A pool that leaves a store gives it up, even if it never gets the next one.
        return holdings if holdings.holds_store else replace(holdings, store=None)

    async def others(self, pool: TritonPool, namespace: str | None) -> list[PoolHoldings]:
        found = map(
            TritonPool.model_validate, await self._kube.list(Kind.of(TritonPool), namespace)
        )
        return [self.of(e) for e in found if (e.namespace, e.name) != (pool.namespace, pool.name)]

    def note_pods(self, pool: TritonPool, held: Iterable[str], lost: Iterable[str]) -> None:
        self._note(replace(self.of(pool), pods=frozenset(held), lost_pods=frozenset(lost)))

    def forget(self, pool: TritonPool) -> None:
        self._latest.pop((pool.namespace, pool.name), None)
        self._installations.pop(pool.metadata.uid, None)

    async def owner_record(self, pool: TritonPool) -> Owner:
        if (uid := pool.metadata.uid) not in self._installations:
            name = self._kube.identifying_namespace(pool.namespace)
            try:
                found = await self._kube.call("GET", NAMESPACES.path(None, name))
            except ApiError as error:
                message = f"The operator cannot read the namespace {name}: {error}"
                raise Outage("InstallationUnknown", message) from error
            self._installations[uid] = str(found["metadata"]["uid"])
        return Owner(
            installation=self._installations[uid],
            namespace=pool.namespace,
            pool=pool.name,
            uid=pool.metadata.uid,
        )

    async def acquire_store(self, pool: TritonPool, session: StoreSession) -> None:
        """Writes the pool's owner record. If another pool owns the store, raises instead."""
        owner = await self.owner_record(pool)
        # Try the server before taking the lock, so that one that hangs holds up no other pool.
        await session.ask(lambda store: store.read(FORMAT_KEY, Record))
        async with self._acquiring[parse_address(session.uri).root]:
            others = await self.others(pool, None)
            for rival in store_rivals(self.of(pool), others):
                if message := await self._conflict(pool, rival.pool, session):
                    self._note(replace(self.of(pool), store=None, lost_store=True))
                    raise StoreError(STORE_TAKEN, message)
            await session.ask(lambda store: write_owner(store, owner))
            self._note(replace(self.of(pool), store=place_of(pool), lost_store=False))

    async def _conflict(
        self, pool: TritonPool, rival: TritonPool, session: StoreSession
    ) -> str | None:
        if place_of(pool).endpoint == place_of(rival).endpoint:
            return store_taken(pool, rival)
        # One server can have many names, so look whether ours has the rival's record.
        owner, theirs = await self.owner_record(rival), session.files.at(rival.spec.store.uri)
        key = owner_key(owner.installation, owner.namespace)
        try:
            if await session.ask(lambda _: theirs.read(key, Owner)) != owner:
                return None
        except (AccessDenied, Refusal):
            return None
        advice = f"If this is only a copy of that store, delete {theirs.uri(key)} from the copy."
        return f"{store_taken(pool, rival)} {advice}"

    def _note(self, holdings: PoolHoldings) -> None:
        self._latest[holdings.pool.namespace, holdings.pool.name] = holdings
