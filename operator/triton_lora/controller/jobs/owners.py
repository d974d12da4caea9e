"""Tracks which resources may have Jobs, since listing one's Jobs scans its whole namespace."""

from triton_lora.api.model import API_VERSION, Json
from triton_lora.controller.runtime.queue import Key
from triton_lora.controller.runtime.shared_reads import SharedReads
from triton_lora.identity.labels import JOB_LABEL
from triton_lora.kube.client import JOBS, Kube


def owners_of(job: Json) -> list[Key]:
    metadata = job["metadata"]
    return [
        Key(owner["kind"], metadata["namespace"], owner["name"])
        for owner in metadata.get("ownerReferences", [])
        if owner["apiVersion"] == API_VERSION
    ]


class JobOwners:
    """Lists each namespace once. After that, `add` must be called for every event of a Job."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._tokens: dict[Key, object] = {}
        self._listed: set[str] = set()
        self._listings = SharedReads[None]()

    def add(self, owner: Key) -> None:
        self._tokens[owner] = object()

    async def token_of(self, owner: Key) -> object | None:
        """Returns a token for `rule_out`, or None if the owner has no Job."""
        if owner.namespace not in self._listed:
            await self._listings.read(owner.namespace, lambda: self._list(owner.namespace))
        return self._tokens.get(owner)

    def rule_out(self, owner: Key, token: object) -> None:
        """Records that a listing found no Job, unless one was added since the token was taken."""
        if self._tokens.get(owner) is token:
            del self._tokens[owner]

    def forget(self, owner: Key) -> None:
        self._tokens.pop(owner, None)

    async def _list(self, namespace: str) -> None:
        if namespace not in self._listed:
            async for page in self._kube.pages(JOBS, namespace, JOB_LABEL):
                for owner in (each for job in page for each in owners_of(job)):
                    self.add(owner)
            self._listed.add(namespace)
