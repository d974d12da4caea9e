"""Reads the stories of adapters, once or until their rollouts end."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.model import Json
from triton_lora.api.pool import TritonPool
from triton_lora.errors import Refusal
from triton_lora.kube.client import ApiError
from triton_lora.plugin.cluster import Cluster
from triton_lora.plugin.installation import deployment_for
from triton_lora.plugin.standing import EXIT_STALLED, EXIT_UNFINISHED, standing_of
from triton_lora.plugin.story import Story, story_of
from triton_lora.plugin.surroundings import (
    base_and_pool,
    defaults_in,
    if_allowed,
    jobs_of,
    operator_deployments,
    read_fleet,
)
from triton_lora.plugin.watching import deleted, is_passing, versions

T = TypeVar("T")

# Budgets and the other adapters' memory are only for show, and cost a request for each node.
_BACKDROP_SECONDS = 10.0
_RETRY_SECONDS = 1.0


def exit_code(stories: Sequence[Story]) -> int:
    states = {story.state for story in stories}
    if states & {"Stalled", "Deleting"}:
        return EXIT_STALLED
    return 0 if states <= {"RolledOut"} else EXIT_UNFINISHED


@dataclass
class Teller:
    cluster: Cluster
    name: str | None
    all_namespaces: bool = False
    _budgets: dict[str, int | None] = field(default_factory=dict)
    _neighbours: list[LoraAdapter] | None = None
    _backdrop_due: float = 0

    async def once(self) -> list[Story]:
        if self.name:
            return await self._stories([await self.cluster.get(LoraAdapter, self.name)])
        return await self._stories(await self.cluster.list(LoraAdapter, self.all_namespaces))

    async def watch(self, show: Callable[[list[Story]], None], seconds: float | None) -> int:
        """Returns the exit code."""
        stories = await self.once()
        show(stories)
        if (code := exit_code(stories)) != EXIT_UNFINISHED:
            return code
        changes = versions(self.cluster, self.name, self.all_namespaces)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), aclosing(changes):
                async for adapters in changes:
                    if self.name and not adapters:
                        raise deleted(self.name)
                    stories = await _patiently(self._stories, adapters)
                    show(stories)
                    if (code := exit_code(stories)) != EXIT_UNFINISHED:
                        break
        return code

    async def _stories(self, adapters: list[LoraAdapter]) -> list[Story]:
        deployments = await operator_deployments(self.cluster)
        if self.name:
            operator = deployment_for(deployments, self.cluster.namespace)
            return [await self._in_full(adapters[0], operator)]
        bases = await if_allowed(self.cluster.list(BaseModel, self.all_namespaces)) or []
        pools = await if_allowed(self.cluster.list(TritonPool, self.all_namespaces)) or []
        base_named = {(each.namespace, each.name): each for each in bases}
        pool_named = {(each.namespace, each.name): each for each in pools}
        stories = []
        for each in adapters:
            base = base_named.get((each.namespace, each.spec.base_model))
            pool = pool_named.get((each.namespace, each.status.pool or ""))
            operator = deployment_for(deployments, each.namespace)
            defaults = defaults_in(operator) if operator else None
            stories.append(story_of(each, standing_of(each, base, pool, defaults)))
        return stories

    async def _in_full(self, adapter: LoraAdapter, operator: Json | None) -> Story:
        (base, pool), jobs = await asyncio.gather(
            base_and_pool(self.cluster, adapter), if_allowed(jobs_of(self.cluster, adapter))
        )
        if pool and time.monotonic() >= self._backdrop_due:
            await self._read_backdrop(pool, operator)
        standing = standing_of(adapter, base, pool, defaults_in(operator) if operator else None)
        return story_of(adapter, standing, jobs or (), self._budgets, self._neighbours)

    async def _read_backdrop(self, pool: TritonPool, operator: Json | None) -> None:
        with suppress(Refusal):  # of the pool's selector, which the adapter's message leads to
            fleet = await read_fleet(self.cluster, pool, operator, with_gpus=False)
            self._budgets = {each.pod: each.budget for each in fleet.view().replicas}
        adapters = await if_allowed(self.cluster.list(LoraAdapter))
        self._neighbours = adapters and [each for each in adapters if each.status.pool == pool.name]
        self._backdrop_due = time.monotonic() + _BACKDROP_SECONDS


async def _patiently(
    read: Callable[[list[LoraAdapter]], Awaitable[T]], adapters: list[LoraAdapter]
) -> T:
    while True:
        try:
            return await read(adapters)
        except ApiError as error:
            if not is_passing(error):
                raise
        await asyncio.sleep(_RETRY_SECONDS)
