"""Follows adapters across dropped watches and restarts of the API server."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.kube.client import ApiError, Kind, Selection
from triton_lora.plugin.cluster import Cluster, explained, parsed
from triton_lora.plugin.text import tell

# A connection that has silently died is noticed after this long.
_WATCH_SECONDS = 60
_PAUSE_SECONDS = 1.0
_EXPIRED = 410
_TRANSIENT = (0, 408, _EXPIRED, 429, 500, 502, 503, 504)


async def versions(
    cluster: Cluster, name: str | None, all_namespaces: bool = False
) -> AsyncGenerator[list[LoraAdapter], None]:
    """Yields the named adapter, or all adapters, now and again after each change."""
    namespace = None if all_namespaces else cluster.namespace
    selection = Selection(
        Kind.of(LoraAdapter), namespace, fields=f"metadata.name={name}" if name else ""
    )
    is_lost = False
    while True:
        try:
            # Each watch starts from a fresh list, so nothing that happened in a gap is missed.
            known, version = dict[tuple[str, str], LoraAdapter](), ""
            async for page in cluster.kube.listing(selection):
                known |= {_key(each): parsed(LoraAdapter, each) for each in page["items"]}
                version = page["metadata"]["resourceVersion"]
            is_lost = False
            yield _current(known, name)
            async with cluster.kube.changes(selection, version, _WATCH_SECONDS) as events:
                async for event in events:
                    if event["type"] == "DELETED":
                        known.pop(_key(event["object"]), None)
                    elif event["type"] != "BOOKMARK":
                        known[_key(event["object"])] = parsed(LoraAdapter, event["object"])
                    yield _current(known, name)
        except ApiError as error:
            if not is_transient(error):
                raise
            if not is_lost and error.status != _EXPIRED:
                tell(f"Lost the watch, and trying again. {explained(error, cluster.server)}")
                is_lost = True
        await asyncio.sleep(_PAUSE_SECONDS)


async def until(cluster: Cluster, name: str, check: Callable[[LoraAdapter], bool]) -> LoraAdapter:
    async with aclosing(versions(cluster, name)) as changes:
        while True:
            (adapter,) = await anext(changes)
            if check(adapter):
                return adapter


def is_transient(error: ApiError) -> bool:
    return error.status in _TRANSIENT


def _key(found: Json) -> tuple[str, str]:
    return found["metadata"]["namespace"], found["metadata"]["name"]


def _current(known: dict[tuple[str, str], LoraAdapter], name: str | None) -> list[LoraAdapter]:
    if name and not known:
        raise Refusal("NotFound", f"The LoraAdapter {name} was deleted.")
    return [known[key] for key in sorted(known)]
