"""Puts a pool's record into a ConfigMap while the store cannot take it.

A deletion or a rollback does not wait for the store. If the operator then stopped, a new pod would
follow the store's outdated record. The kubelet hands it this newer one, with no operator.
"""

import base64
import logging

from triton_lora.kube.client import CONFIG_MAPS, ApiError, Kube
from triton_lora.record.format import FALLBACK_CONFIG_MAP, fallback_key

log = logging.getLogger(__name__)


class Fallback:
    def __init__(self, kube: Kube, namespace: str) -> None:
        self._kube, self._namespace = kube, namespace
        self._held: dict[str, int | None] = {}
        """By store, the version in the ConfigMap. Without an entry, that is unknown."""

    def has(self, store: str, version: int) -> bool:
        return self._held.get(store) == version

    async def put(self, store: str, version: int, data: bytes) -> None:
        self._held.pop(store, None)
        try:
            await self._apply(store, {fallback_key(store): base64.b64encode(data).decode()})
        except ApiError as error:
            # A quota or a missing right must not hold up a rollback.
            if not error.is_rejection:
                raise
            log.warning("A new pod may follow the store's outdated record: %s", error)
        self._held[store] = version

    async def clear(self, store: str) -> None:
        if store in self._held and self._held[store] is None:
            return
        try:
            found = await self._kube.get(CONFIG_MAPS, self._namespace, FALLBACK_CONFIG_MAP) or {}
            if fallback_key(store) in found.get("binaryData", {}):
                await self._apply(store, {})
        except ApiError as error:
            if not error.is_rejection:
                raise
            log.warning("Cannot use the ConfigMap %s: %s", FALLBACK_CONFIG_MAP, error)
        self._held[store] = None

    async def _apply(self, store: str, files: dict[str, str]) -> None:
        metadata = {"name": FALLBACK_CONFIG_MAP}
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "binaryData": files}
        # A manager for each store, so that no pool removes another's key.
        manager = f"triton-lora-{fallback_key(store)}"
        await self._kube.apply(CONFIG_MAPS, self._namespace, body, manager)
