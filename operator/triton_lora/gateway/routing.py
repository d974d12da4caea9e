"""Sends a request to one revision on one replica, and to another replica if that one is gone.

The gateway asks where the adapter's name leads, and then calls that model by its own name. So the
tokenizer and the weights of an answer are of one revision, whenever the name is switched.
Each request asks anew. Status would tell of a switch too, but a client may hear of it first.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TypeVar

from triton_lora.api.adapter import Revision
from triton_lora.gateway.directory import Adapter, Alias, Directory, bare_base
from triton_lora.gateway.errors import RequestError, Unavailable
from triton_lora.gateway.replica import Replica
from triton_lora.identity.signature import Signature

T = TypeVar("T")

_SHUNNED_SECONDS = 2.0
# Status may trail Triton by a moment, so every replica is tried again after each of these.
_PAUSES = (0.05, 0.25, 0.7)


@dataclass(frozen=True)
class Route:
    replica: Replica
    model: str
    """The revision's own name in Triton."""
    revision: Revision
    signature: Signature
    is_bare: bool
    """Whether the request is for the base of this revision's engine."""

    @property
    def label(self) -> str:
        """What an answer names as its revision."""
        return self.revision.recipe.base if self.is_bare else self.revision.id


class Routes:
    def __init__(self, directory: Directory, connect: Callable[[str], Replica]) -> None:
        self._directory, self._connect = directory, connect
        self._replicas: dict[str, Replica] = {}
        self._shunned: dict[tuple[str, str], float] = {}
        directory.on_change.append(self._close_unused)

    def require(self, name: str) -> dict[str, Adapter]:
        """Returns the replicas that serve the name, each with the adapter to ask for there."""
        if adapter := self._directory.adapters.get(name):
            return dict.fromkeys(adapter.addresses, adapter)
        if name in (bases := self._directory.bases()):
            return bases[name]
        close = get_close_matches(name[:100], [*self._directory.adapters, *bases], n=1)
        hint = f"Did you mean {close[0]}?" if close else "/v1/models lists those that it has."
        message = f"This pool has no LoraAdapter {name!r:.100}. {hint}"
        raise RequestError(404, "model_not_found", message, "model")

    async def call(
        self, name: str, work: Callable[[Route], Awaitable[T]], *, eager: bool = False
    ) -> T:
        """Runs `work`, and runs it again elsewhere for as long as it raises Unavailable.

        If `eager`, it starts on the last known revision while the alias is read, and is cancelled
        and started again if that has changed.
        """
        cause = f"See `kubectl triton-lora status {name}`."
        for pause in (0, *_PAUSES):
            if pause:
                await asyncio.sleep(pause)
            for adapter, address in self._choices(name):
                try:
                    return await self._call_at(name, adapter, address, work, eager)
                except Unavailable as error:
                    cause = error.message
                    adapter.aliases.pop(address, None)
                    self._shunned[name, address] = time.monotonic() + _SHUNNED_SECONDS
        raise Unavailable(f"No replica can answer for {name} now. {cause}")

    def _choices(self, name: str) -> list[tuple[Adapter, str]]:
        """Returns the replicas in random order, so that a canary gets its share and no more."""
        choices = [(adapter, address) for address, adapter in self.require(name).items()]
        random.shuffle(choices)
        if self._shunned:
            now = time.monotonic()
            self._shunned = {key: end for key, end in self._shunned.items() if end > now}
            choices.sort(key=lambda each: (name, each[1]) in self._shunned)
        return choices

    async def _call_at(
        self,
        name: str,
        adapter: Adapter,
        address: str,
        work: Callable[[Route], Awaitable[T]],
        eager: bool,
    ) -> T:
        if address not in self._replicas:
            self._replicas[address] = self._connect(address)
        replica = self._replicas[address]

        async def work_on(alias: Alias) -> T:
            return await work(_route(name, adapter, replica, alias))

        known = adapter.aliases.get(address)
        started = asyncio.create_task(work_on(known)) if known and eager else None
        try:
            alias = adapter.aliases[address] = await replica.alias(adapter.name, known)
            if started and alias == known:
                return await started
        finally:
            if started:
                # It also keeps an error of the abandoned work out of the log.
                started.cancel()
        return await work_on(alias)

    def _close_unused(self) -> None:
        used = {address for each in self._directory.adapters.values() for address in each.addresses}
        for address in self._replicas.keys() - used:
            self._replicas.pop(address).close()


def _route(name: str, adapter: Adapter, replica: Replica, alias: Alias) -> Route:
    revision, is_bare = adapter.revision_at(alias), name != adapter.name
    if revision is None or (is_bare and bare_base(revision) != name):
        raise Unavailable("A replica serves a revision that the adapter's status does not have.")
    return Route(replica, alias.model, revision, alias.signature, is_bare)
