"""Changes adapters and follows them through one watch, which costs far less than a kubectl each."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from tritonclient.utils import InferenceServerException

from tests.e2e.cluster import Cluster, Version, eventually
from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.model import Json
from triton_lora.kube.client import Kind, Kube
from triton_lora.sandbox.session import condition, has_settled, holds
from triton_lora.triton.errors import answered, shows

_ADAPTERS = Kind.of(LoraAdapter)
_LONGEST_SECONDS = 240


class Changes:
    def __init__(self, kube: Kube) -> None:
        self.kube = kube
        self._latest: dict[str, Json] = {}
        self._changed = asyncio.Condition()

    async def follow(self) -> None:
        while True:
            async for event in self.kube.watch(_ADAPTERS):
                if event["type"] != "ERROR":
                    async with self._changed:
                        self._latest[event["object"]["metadata"]["name"]] = event["object"]
                        self._changed.notify_all()

    async def until(self, name: str, check: Callable[[Json], object]) -> Json:
        async with asyncio.timeout(_LONGEST_SECONDS), self._changed:
            await self._changed.wait_for(lambda: name in self._latest and check(self._latest[name]))
            return self._latest[name]

    async def settle(self, name: str, version: Version) -> Json:
        """Asks for the version, and returns the adapter once it is Ready or Stalled."""
        change = {"spec": {"source": {"uri": version.uri}}}
        patched = await self.kube.patch(_ADAPTERS, "default", name, change)
        generation = patched["metadata"]["generation"]
        return await self.until(
            name, lambda each: each["metadata"]["generation"] == generation and has_settled(each)
        )

    async def serve(self, name: str, version: Version) -> tuple[float, float]:
        """From before the write until the watch shows Ready, on the monotonic clock."""
        start = time.monotonic()
        if not holds(adapter := await self.settle(name, version), "Ready"):
            raise SystemExit(f"{name}: {condition(adapter, 'Ready')['message']}")
        return start, time.monotonic()


@asynccontextmanager
async def changes_on(cluster: Cluster) -> AsyncIterator[Changes]:
    kube = await Kube.connect(str(cluster.state.kubeconfig))
    changes = Changes(kube)
    following = asyncio.create_task(changes.follow())
    try:
        yield changes
    finally:
        following.cancel()
        await kube.close()


def introduce(
    cluster: Cluster, windows: dict[str, str], versions: list[Version], base: str, **spec: object
) -> None:
    """Takes each adapter, with its rollback window, through all versions. The last then serves."""
    for version in versions:
        cluster.kubectl.apply(
            *(
                cluster.adapter(name, version.uri, base, rollout={"rollbackWindow": window}, **spec)
                for name, window in windows.items()
            )
        )
        for name in windows:
            if not holds(adapter := cluster.until(f"lora/{name}", has_settled), "Ready"):
                raise SystemExit(f"{name}: {condition(adapter, 'Ready')['message']}")


def await_unload(cluster: Cluster, hosts: list[str], name: str) -> None:
    """Waits until each replica has only the alias and its target, so that a change must load."""

    def is_unloaded(host: str) -> bool:
        try:
            return len(cluster.loaded(host, name)) == 2
        except InferenceServerException as error:
            # Triton fails the statistics if another adapter's model leaves during the call.
            if shows(answered(error.message()), "model in transit"):
                return False
            raise

    eventually(lambda: all(map(is_unloaded, hosts)))


def loads_of(cluster: Cluster, names: Iterable[str]) -> int:
    """Counts the loads of these adapters' revisions in the replicas' logs."""
    log = cluster.triton_logs()
    return sum(log.count(f"successfully loaded '{name}--") for name in names)
