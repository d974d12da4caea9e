"""Reconciles a TritonPool."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime

from triton_lora.api.pool import TritonPool
from triton_lora.backends.registry import Defaults
from triton_lora.controller.pools.pool import adapters_of
from triton_lora.controller.pools.registry import Pools
from triton_lora.controller.replicas.replica import Replica
from triton_lora.controller.runtime.queue import Key, jittered
from triton_lora.controller.status import StatusWriter
from triton_lora.decide.pool import decide_pool, is_loading, needs_adapters
from triton_lora.identity.names import READINESS_MODEL
from triton_lora.kube.client import Kube
from triton_lora.tasks import spawn
from triton_lora.triton.config import READINESS_FILES, readiness_config
from triton_lora.triton.errors import TritonError

# Secrets are not watched, so this is how soon a new or rotated one is picked up.
_RESYNC_SECONDS = 30.0
_TROUBLED_RESYNC_SECONDS = 3.0


@dataclass(eq=False)
class PoolReconciler:
    _kube: Kube
    _pools: Pools
    _writer: StatusWriter
    _defaults: Defaults

    async def __call__(self, key: Key) -> float | None:
        if (pool := await self._pools.sync(key)) is None:
            return None
        # Read before the adapters are listed, so that no replica is judged by an older list.
        view, facts = pool.view(), pool.facts()
        loading = any(map(is_loading, view.replicas))
        found = await adapters_of(self._kube, view.resource) if needs_adapters(view) else []
        adapters = [each for each in found if each.status.pool == key.name]
        decision = decide_pool(view, adapters, self._defaults, datetime.now(UTC), facts)
        for pod in decision.admit:
            replica = pool.replicas.get(pod)
            if replica and (replica.admission is None or replica.admission.done()):
                replica.admission = spawn(self._admit(view.resource, replica))
        deletions = pool.pending_deletions()
        status = decision.status.replace(deletions=deletions or None)
        await self._writer.write(view.resource, status, decision.state)
        was_ready = {each.pod for each in view.resource.status.replicas if each.state == "Ready"}
        for pod in (
            e.pod for e in status.replicas if e.state == "Ready" and e.pod not in was_ready
        ):
            self._writer.event(view.resource, "ReplicaAdmitted", f"Pod {pod} may take traffic.")
        pool.deletions.were_stored(deletions)
        settled = decision.state.kind == "ready" and not (loading or deletions)
        return jittered(_RESYNC_SECONDS if settled else _TROUBLED_RESYNC_SECONDS)

    async def _admit(self, pool: TritonPool, replica: Replica) -> None:
        pod = replica.pod.pod
        try:
            await replica.triton.load_inline(
                READINESS_MODEL, readiness_config(READINESS_MODEL), READINESS_FILES
            )
            await replica.refresh()
        except TritonError as error:
            message = (
                f"Pod {pod} stays unready, because {READINESS_MODEL} does not load: {error}. "
                "It needs Triton's python backend."
            )
            self._writer.event(pool, "MarkerFailed", message, warning=True)
            await asyncio.sleep(_RESYNC_SECONDS)
