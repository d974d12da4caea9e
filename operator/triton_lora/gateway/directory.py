"""Which adapters the pool has, and which replicas serve each, from the adapters' status."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import ValidationError

from triton_lora.api.adapter import AdapterStatus, LoraAdapter, Revision
from triton_lora.api.addresses import host_port
from triton_lora.api.model import Json, Metadata
from triton_lora.errors import Outage
from triton_lora.identity.signature import Signature
from triton_lora.kube.client import SLICES, Kind, Kube, Selection

log = logging.getLogger(__name__)

_WATCH_SECONDS = 600
_RETRY_SECONDS = 1.0


class Alias(NamedTuple):
    """Where an adapter's name leads on one replica."""

    model: str
    revision: str | None
    signature: Signature
    digest: bytes
    """Of the config that it was read from."""


@dataclass(frozen=True)
class Adapter:
    name: str
    created: int
    addresses: list[str]
    """The replicas that the adapter's own Service would send requests to."""
    revisions: list[Revision]
    bases: dict[str, str]
    """By address, the bare base that the adapter's engine there can also answer for."""
    aliases: dict[str, Alias] = field(default_factory=dict)
    """The latest read of each replica. Any change of the adapter drops them."""

    def revision_at(self, alias: Alias) -> Revision | None:
        """Revisions that differ only in their samples share a model, so the id comes first."""
        fitting = [e for e in self.revisions if alias.model in (b.model for b in e.builds)]
        return min(fitting, key=lambda each: each.id != alias.revision, default=None)


def bare_base(revision: Revision) -> str | None:
    """Returns the BaseModel that this revision's engine can also answer for."""
    recipe = revision.recipe
    shares_base = recipe.mode and recipe.engine.backend == "vllm"
    return revision.origin.base_model if shares_base and revision.origin else None


class Directory:
    def __init__(self, pool: str) -> None:
        self.adapters: dict[str, Adapter] = {}
        self.is_loaded = asyncio.Event()
        self.on_change: list[Callable[[], None]] = []
        self._pool = pool

    def bases(self) -> dict[str, dict[str, Adapter]]:
        """Returns the bases that can be called, with an adapter that keeps each on a replica."""
        found: dict[str, dict[str, Adapter]] = {}
        for adapter in self.adapters.values():
            for address, name in adapter.bases.items():
                if name not in self.adapters:
                    found.setdefault(name, {})[address] = adapter
        return found

    async def follow(self, kube: Kube, namespace: str) -> None:
        """Runs for ever. While the API server is away, what was last known stays in use."""
        selection = Selection(Kind.of(LoraAdapter), namespace)
        while True:
            try:
                await self._watch(kube, selection, await self._list(kube, selection))
            except Outage as error:
                log.warning("Cannot watch the LoraAdapters: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _list(self, kube: Kube, selection: Selection) -> str:
        listed, version = set[str](), ""
        async for page in kube.listing(selection):
            listed |= {await self._note(kube, each) for each in page["items"]}
            version = page["metadata"]["resourceVersion"]
        self.adapters = {name: each for name, each in self.adapters.items() if name in listed}
        self.is_loaded.set()
        self._changed()
        return version

    async def _watch(self, kube: Kube, selection: Selection, version: str) -> None:
        async with kube.changes(selection, version, _WATCH_SECONDS) as events:
            async for event in events:
                if event["type"] != "BOOKMARK":
                    name = await self._note(kube, event["object"])
                    if event["type"] == "DELETED":
                        self.adapters.pop(name, None)
                    self._changed()

    async def _note(self, kube: Kube, resource: Json) -> str:
        """Takes in one LoraAdapter, and returns its name."""
        name: str = resource["metadata"]["name"]
        try:
            # The spec may hold anything that a user applied, and what serves is in status.
            status = AdapterStatus.model_validate(resource.get("status", {}))
            created = Metadata.model_validate(resource["metadata"]).creation_timestamp
        except ValidationError as error:
            log.warning("Cannot read the status of %s. Is the operator newer? %s", name, error)
            return name
        if status.pool != self._pool:
            self.adapters.pop(name, None)
            return name
        routed = {each.address: each.revision for each in status.replicas if each.routed}
        base_of = {each.id: bare_base(each) for each in status.revisions}
        bases = {address: base for address, id in routed.items() if (base := base_of.get(id or ""))}
        since = int(created.timestamp()) if created else 0
        addresses = list(routed)
        if status.current and status.service and not addresses:
            addresses = await _stopping(kube, resource["metadata"]["namespace"], status.service)
        self.adapters[name] = Adapter(name, since, addresses, status.revisions, bases)
        return name

    def _changed(self) -> None:
        for notify in self.on_change:
            notify()


async def _stopping(kube: Kube, namespace: str, service: str) -> list[str]:
    """Returns the replicas that are being deleted. They bridge the load on another pod."""
    try:
        found = await kube.get(SLICES, namespace, service) or {}
    except Outage as error:
        log.warning("Cannot read the EndpointSlice %s: %s", service, error)
        return []
    ports = [each["port"] for each in found.get("ports") or () if each["name"] == "grpc"]
    hosts = (each["addresses"][0] for each in found.get("endpoints") or ())
    return [host_port(e, port) for e in hosts for port in ports]
