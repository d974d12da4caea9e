"""Puts a pool's record into a ConfigMap while the store cannot take it.

A deletion or a rollback does not wait for the store. If the operator then stopped, a new pod would
follow the store's outdated record. The kubelet hands it this newer one, with no operator.
"""

import base64
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from triton_lora.kube.client import CONFIG_MAPS, ApiError, Kube
from triton_lora.record.format import FALLBACK_CONFIG_MAP

log = logging.getLogger(__name__)

_UNKNOWN_VERSION = 0


class Fallback:
    """Each method takes the record's key in the ConfigMap."""

    def __init__(self, kube: Kube, namespace: str) -> None:
        self._kube, self._namespace = kube, namespace
        self._held: dict[str, int | None] = {}
        """The version in the ConfigMap, or None if it has no record. Without an entry, we ask."""

    async def is_used(self, key: str) -> bool:
        if key not in self._held:
            with self._unless_refused(key, then=None):
                found = await self._kube.get(CONFIG_MAPS, self._namespace, FALLBACK_CONFIG_MAP)
                is_there = key in (found or {}).get("binaryData", {})
                self._held[key] = _UNKNOWN_VERSION if is_there else None
        return self._held.get(key) is not None

    def has(self, key: str, version: int) -> bool:
        return self._held.get(key) == version

    async def put(self, key: str, version: int, data: bytes) -> None:
        await self._apply(key, version, {key: base64.b64encode(data).decode()})

    async def clear(self, key: str) -> None:
        if await self.is_used(key):
            await self._apply(key, None, {})

    async def _apply(self, key: str, version: int | None, files: dict[str, str]) -> None:
        metadata = {"name": FALLBACK_CONFIG_MAP}
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "binaryData": files}
        self._held.pop(key, None)
        with self._unless_refused(key, then=version):
            # A manager for each key, so that no pool removes another's.
            await self._kube.apply(CONFIG_MAPS, self._namespace, body, f"triton-lora-{key}")
            self._held[key] = version

    @contextmanager
    def _unless_refused(self, key: str, then: int | None) -> Iterator[None]:
        """A quota, a missing right or a webhook that is down must not hold up a rollback."""
        try:
            yield
        except ApiError as error:
            if not (error.is_rejection or error.status == 500):
                raise
            log.warning(
                "While the store is down, a new pod may follow an outdated record: %s", error
            )
            # A webhook may come back, so that is tried again.
            if error.is_rejection:
                self._held[key] = then
