"""Reads the status of adapters, once or until their rollouts end."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.pool import TritonPool
from triton_lora.errors import Refusal
from triton_lora.kube.client import ApiError
from triton_lora.plugin.cluster import Cluster, if_allowed
from triton_lora.plugin.installation import Installation, find_operators, operator_for, why_stale
from triton_lora.plugin.rollout_state import EXIT_STALLED, EXIT_UNFINISHED, rollout_state
from triton_lora.plugin.summary import Summary, summary_of
from triton_lora.plugin.surroundings import base_and_pool, jobs_of, read_fleet
from triton_lora.plugin.watching import is_transient, versions

# Budgets and the other adapters' memory are only displayed, and cost a request for each node.
_POOL_MEMORY_SECONDS = 10.0
_RETRY_SECONDS = 1.0


def exit_code(summaries: Sequence[Summary]) -> int:
    states = {summary.state for summary in summaries}
    if states & {"Stalled", "Deleting"}:
        return EXIT_STALLED
    return 0 if states <= {"RolledOut"} else EXIT_UNFINISHED


@dataclass
class StatusReader:
    cluster: Cluster
    name: str | None
    all_namespaces: bool = False
    _budgets: dict[str, int | None] = field(default_factory=dict)
    _neighbours: list[LoraAdapter] | None = None
    _pool_memory_due: float = 0

    async def once(self) -> list[Summary]:
        if self.name:
            return await self._summaries([await self.cluster.get(LoraAdapter, self.name)])
        return await self._summaries(await self.cluster.list(LoraAdapter, self.all_namespaces))

    async def watch(self, show: Callable[[list[Summary]], None], seconds: float | None) -> int:
        """Returns the exit code."""
        summaries = await self.once()
        show(summaries)
        if (code := exit_code(summaries)) != EXIT_UNFINISHED:
            return code
        changes = versions(self.cluster, self.name, self.all_namespaces)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), aclosing(changes):
                async for adapters in changes:
                    summaries = await self._summaries_despite_outages(adapters)
                    show(summaries)
                    if (code := exit_code(summaries)) != EXIT_UNFINISHED:
                        break
        return code

    async def _summaries_despite_outages(self, adapters: list[LoraAdapter]) -> list[Summary]:
        while True:
            try:
                return await self._summaries(adapters)
            except ApiError as error:
                if not is_transient(error):
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def _summaries(self, adapters: list[LoraAdapter]) -> list[Summary]:
        operators = await find_operators(self.cluster)
        return [
            each.as_stale(cause) if (cause := why_stale(operators, each.namespace)) else each
            for each in await self._as_reported(adapters, operators)
        ]

    async def _as_reported(
        self, adapters: list[LoraAdapter], operators: list[Installation] | None
    ) -> list[Summary]:
        if self.name:
            operator = operator_for(operators, self.cluster.namespace)
            return [await self._detailed(adapters[0], operator)]
        bases = await if_allowed(self.cluster.list(BaseModel, self.all_namespaces)) or []
        pools = await if_allowed(self.cluster.list(TritonPool, self.all_namespaces)) or []
        base_named = {(each.namespace, each.name): each for each in bases}
        pool_named = {(each.namespace, each.name): each for each in pools}
        summaries = []
        for each in adapters:
            base = base_named.get((each.namespace, each.spec.base_model))
            pool = pool_named.get((each.namespace, each.status.pool or ""))
            operator = operator_for(operators, each.namespace)
            defaults = operator.defaults if operator else None
            summaries.append(summary_of(each, rollout_state(each, base, pool, defaults), base))
        return summaries

    async def _detailed(self, adapter: LoraAdapter, operator: Installation | None) -> Summary:
        (base, pool), jobs = await asyncio.gather(
            base_and_pool(self.cluster, adapter), if_allowed(jobs_of(self.cluster, adapter))
        )
        if pool and time.monotonic() >= self._pool_memory_due:
            await self._read_pool_memory(pool, operator)
        rollout = rollout_state(adapter, base, pool, operator.defaults if operator else None)
        return summary_of(adapter, rollout, base, jobs or (), self._budgets, self._neighbours)

    async def _read_pool_memory(self, pool: TritonPool, operator: Installation | None) -> None:
        with suppress(Refusal):  # An invalid selector, which the pool itself reports.
            fleet = await read_fleet(self.cluster, pool, operator)
            self._budgets = {each.pod: each.budget for each in fleet.view().replicas}
        adapters = await if_allowed(self.cluster.list(LoraAdapter))
        self._neighbours = adapters and [each for each in adapters if each.status.pool == pool.name]
        self._pool_memory_due = time.monotonic() + _POOL_MEMORY_SECONDS
