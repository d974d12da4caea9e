"""One pass over a TritonPool."""

import asyncio
from datetime import UTC, datetime

from triton_lora.api.pool import TritonPool
from triton_lora.artifacts.names import MARKER
from triton_lora.clients.kube import Kube
from triton_lora.clients.triton import TritonError
from triton_lora.clients.triton_config import MARKER_FILES, marker_config
from triton_lora.controller.pools import Pools, adapters_on
from triton_lora.controller.queue import Key, jittered
from triton_lora.controller.replica import Replica
from triton_lora.controller.status import StatusWriter
from triton_lora.controller.tasks import spawn
from triton_lora.decide.observation import Defaults
from triton_lora.decide.pool import decide_pool, is_filling, needs_adapters

# Secrets are not watched, so this is how soon a new or rotated one is picked up.
_RESYNC_SECONDS = 30.0
_TROUBLED_RESYNC_SECONDS = 3.0


class PoolReconciler:
    def __init__(self, kube: Kube, pools: Pools, writer: StatusWriter, defaults: Defaults) -> None:
        self._defaults = defaults
        self._kube = kube
        self._pools = pools
        self._writer = writer

    async def __call__(self, key: Key) -> float | None:
        if (pool := await self._pools.sync(key)) is None:
            return None
        # Taken before the list, so that no replica is judged without it.
        view, standing = pool.view(), pool.standing()
        filling = any(map(is_filling, view.replicas))
        adapters = await adapters_on(self._kube, key) if needs_adapters(view) else []
        decision = decide_pool(view, adapters, self._defaults, datetime.now(UTC), standing)
        for pod in decision.admit:
            replica = pool.replicas.get(pod)
            if replica and not replica.activity[MARKER].steps:
                replica.activity[MARKER].steps[MARKER] = spawn(self._admit(view.resource, replica))
        await self._writer.write(view.resource, decision.status, decision.state)
        settled = decision.state.kind == "ready" and not filling
        return jittered(_RESYNC_SECONDS if settled else _TROUBLED_RESYNC_SECONDS)

    async def _admit(self, pool: TritonPool, replica: Replica) -> None:
        pod = replica.pod.pod
        try:
            await replica.triton.load_inline(MARKER, marker_config(MARKER), MARKER_FILES)
            await replica.refresh()
            self._writer.event(pool, "ReplicaAdmitted", f"Pod {pod} may take traffic.")
        except TritonError as error:
            message = (
                f"Pod {pod} stays unready, because {MARKER} does not load: {error}. "
                "It needs Triton's python backend."
            )
            self._writer.event(pool, "MarkerFailed", message, warning=True)
            await asyncio.sleep(_RESYNC_SECONDS)
        finally:
            replica.activity[MARKER].steps.clear()
