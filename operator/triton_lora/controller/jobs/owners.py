"""Who may have a Job. To ask for one owner's has the API server go through all of a namespace."""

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
    """Lists each namespace once, and from then on has to be told of every claim and every event."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._signs: dict[Key, object] = {}
        self._listed: set[str] = set()
        self._listings = SharedReads[None]()

    def add(self, owner: Key) -> None:
        self._signs[owner] = object()

    async def latest_sign(self, owner: Key) -> object | None:
        """None where it has no Job."""
        if owner.namespace not in self._listed:
            await self._listings.read(owner.namespace, lambda: self._list(owner.namespace))
        return self._signs.get(owner)

    def rule_out(self, owner: Key, sign: object) -> None:
        """A look after this sign has found no Job. One that has come since stands."""
        if self._signs.get(owner) is sign:
            del self._signs[owner]

    def forget(self, owner: Key) -> None:
        self._signs.pop(owner, None)

    async def _list(self, namespace: str) -> None:
        if namespace not in self._listed:
            async for page in self._kube.pages(JOBS, namespace, JOB_LABEL):
                for owner in (each for job in page for each in owners_of(job)):
                    self.add(owner)
            self._listed.add(namespace)
