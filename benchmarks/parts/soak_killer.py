"""Sends SIGKILL to a sandbox's processes, and records how long each pod was down.

The sandbox restarts a killed container at once, in the same pod. So the operator keeps its
identity, and takes its Lease back without waiting.
"""

import asyncio
import random
import time

from benchmarks.parts.soak_tally import GATEWAY, Kill, Tally
from tests.e2e.cluster import Cluster
from tests.e2e.processes import process_of
from triton_lora.api.model import Json
from triton_lora.kube.client import PODS, Kube
from triton_lora.sandbox import workloads

_SIDECAR = "sidecar"
_LABELS = {
    "operator": "app.kubernetes.io/name=triton-lora-operator",
    _SIDECAR: f"app={workloads.POOL}",
    GATEWAY: f"app={workloads.GATEWAY}",
    "store": "app=minio",
}
_POLL_SECONDS = 0.2
_LONGEST_RECOVERY_SECONDS = 120


class Killer:
    """Kills one target. Each target has its own killer, so outages can overlap."""

    def __init__(self, cluster: Cluster, kube: Kube, tally: Tally, target: str, seed: int) -> None:
        self._cluster, self._kube, self._tally, self._target = cluster, kube, tally, target
        self._chance = random.Random(f"{seed} {target}")

    async def run(self, kills: int, swaps: int) -> None:
        """Kills at random counts of swaps, so that a fast machine gets as many as a slow one."""
        for count in sorted(self._chance.randrange(swaps) for _ in range(kills)):
            while self._tally.swaps.total() < count:
                await asyncio.sleep(_POLL_SECONDS)
            pods = await self._kube.list(PODS, "default", _LABELS[self._target])
            await self._kill(self._chance.choice(pods))

    async def _kill(self, pod: Json) -> None:
        name, restarts = pod["metadata"]["name"], self._container(pod)["restartCount"]
        container = _SIDECAR if self._target == _SIDECAR else None
        process = process_of(self._cluster.state, pod, container)
        if process is None:
            self._tally.stuck.append(f"The {self._target} in {name} has ended by itself.")
            return
        self._tally.kills.append(kill := Kill(self._target, name, time.monotonic()))
        process.kill()
        while time.monotonic() < kill.at + _LONGEST_RECOVERY_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
            status = self._container(await self._kube.get(PODS, "default", name))
            if status["restartCount"] > restarts and status["ready"]:
                kill.recovered_at = time.monotonic()
                return
        self._tally.stuck.append(f"The {self._target} in {name} did not get ready again.")

    def _container(self, pod: Json) -> Json:
        kind = "initContainerStatuses" if self._target == _SIDECAR else "containerStatuses"
        return pod["status"][kind][0]
