"""Notices when a Secret that the Jobs use has changed. The operator may not watch Secrets."""

from collections.abc import Iterable

from triton_lora.identity.keys import short_fingerprint
from triton_lora.kube.client import SECRETS, Kube


class SecretVersions:
    def __init__(self, kube: Kube, namespace: str) -> None:
        self._kube, self._namespace = kube, namespace
        self._versions: dict[str, str] = {}

    async def of(self, names: Iterable[str]) -> str:
        """Returns a text that changes when any of them does. It says nothing of their contents."""
        names = sorted(set(names))
        for name in names:
            if name not in self._versions:
                self._versions[name] = await self._read(name)
        return short_fingerprint(*(self._versions[name] for name in names))

    async def refresh(self) -> bool:
        """Reads again all that were asked for. Returns whether one has changed."""
        before = dict(self._versions)
        for name in before:
            self._versions[name] = await self._read(name)
        return any(self._versions[name] != version for name, version in before.items())

    async def _read(self, name: str) -> str:
        secret = await self._kube.get(SECRETS, self._namespace, name)
        return str(secret["metadata"]["resourceVersion"]) if secret else ""
