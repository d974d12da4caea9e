"""Registers the nodes, runs the pods that the scheduler binds, and serves `kubectl logs`."""

import asyncio
import itertools
import logging

from aiohttp import web

from triton_lora.api.model import Json
from triton_lora.kube.client import NODES, PODS, ApiError, Kube
from triton_lora.sandbox.node.container import log_file
from triton_lora.sandbox.node.pod import PodRunner
from triton_lora.sandbox.pki import server_context
from triton_lora.sandbox.stand_ins.backends import write_backends
from triton_lora.sandbox.state import SandboxState

log = logging.getLogger(__name__)

_GPU = "nvidia.com/gpu"


class NodeAgent:
    def __init__(self, kube: Kube, state: SandboxState) -> None:
        self._kube = kube
        self._state = state
        self._runners: dict[str, PodRunner] = {}
        self._hosts = itertools.cycle(range(2, 255))

    async def register(self) -> None:
        write_backends(self._state.toolchain, self._state.data / "backends")
        # It has GPUs, because a build asks for one even where a stand-in does the work.
        await self._add_node("sandbox", 2, {}, [])
        taint = {"key": _GPU, "effect": "NoSchedule"}
        for number, product in enumerate(self._state.gpus, start=1):
            await self._add_node(f"gpu-{number}", 4, {f"{_GPU}.product": product}, [taint])

    async def _add_node(self, name: str, gpus: int, labels: Json, taints: list[Json]) -> None:
        capacity = {"cpu": "64", "memory": "1Ti", "ephemeral-storage": "4Ti", "pods": "250"}
        capacity[_GPU] = str(gpus)
        status = {
            "capacity": capacity,
            "allocatable": capacity,
            "conditions": [{"type": "Ready", "status": "True", "reason": "StandIn"}],
            "addresses": [{"type": "InternalIP", "address": self._state.host}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._state.ports["node"]}},
            "nodeInfo": {"kubeletVersion": "stand-in"},
        }
        labels = labels | {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
        node = {
            "metadata": {"name": name, "labels": labels},
            "spec": {"taints": taints},
            "status": status,
        }
        await self._kube.create(NODES, None, node)

    async def run(self) -> None:
        await self._serve_logs()
        async with asyncio.TaskGroup() as pods:
            while True:
                try:
                    async for event in self._kube.watch(PODS):
                        if runner := self._handle(event["type"], event["object"]):
                            pods.create_task(self._run_pod(runner))
                except ApiError as error:
                    log.warning("%s", error)
                    await asyncio.sleep(1)

    def _handle(self, change: str, pod: Json) -> PodRunner | None:
        """Passes a deletion on to the pod's runner. Returns a runner if the pod is new."""
        if change == "ERROR" or not pod["spec"].get("nodeName"):
            return None
        uid, new = pod["metadata"]["uid"], None
        if change == "DELETED":
            if runner := self._runners.pop(uid, None):
                runner.delete(0)
            return None
        if uid not in self._runners:
            new = self._runners[uid] = PodRunner(self._kube, self._state, pod, self._free_address())
        if "deletionTimestamp" in pod["metadata"]:
            self._runners[uid].delete(pod["metadata"].get("deletionGracePeriodSeconds", 0))
        return new

    def _free_address(self) -> str:
        taken = {runner.ip for runner in self._runners.values() if not runner.ended}
        addresses = (f"{self._state.network}.{host}" for host in self._hosts)
        return next(address for address in addresses if address not in taken)

    @staticmethod
    async def _run_pod(runner: PodRunner) -> None:
        try:
            await runner.run()
        except Exception:  # one pod that cannot be run must not end the sandbox
            log.exception("A pod could not be run")

    async def _serve_logs(self) -> None:
        async def logs(request: web.Request) -> web.Response:
            path = log_file(self._state, **request.match_info)
            lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
            count = int(request.query.get("tailLines", len(lines)))
            return web.Response(body=b"".join(lines[max(len(lines) - count, 0) :]))

        app = web.Application()
        app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", logs)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        port, tls = self._state.ports["node"], server_context(self._state)
        await web.TCPSite(runner, self._state.host, port, ssl_context=tls).start()
