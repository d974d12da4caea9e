"""Runs one pod's containers in order, and reports its status."""

import asyncio
import shutil
from contextlib import suppress

from triton_lora.api.model import Json
from triton_lora.kube.client import PODS, ApiError, Conflict, Gone, Kube
from triton_lora.sandbox.node.container import RETRY_SECONDS, ContainerRunner, log_file, now
from triton_lora.sandbox.node.launch import Launcher
from triton_lora.sandbox.state import SandboxState

_STRATEGIC_MERGE = "application/strategic-merge-patch+json"


class PodRunner:
    def __init__(self, kube: Kube, state: SandboxState, pod: Json, ip: str) -> None:
        self.ip = ip
        self.ended = False
        self._kube = kube
        self._state = state
        self._pod = pod
        self._namespace, self._name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        self._launcher = Launcher(kube, state, pod, ip)
        policy = pod["spec"]["restartPolicy"]
        until_done = "Never" if policy == "Never" else "OnFailure"
        self._initial = [
            self._runner(each, each.get("restartPolicy", until_done))
            for each in pod["spec"].get("initContainers", [])
        ]
        self._sidecars = [e for e in self._initial if e.spec.get("restartPolicy") == "Always"]
        self._main = [self._runner(each, policy) for each in pod["spec"]["containers"]]
        self._started = now()
        self._ready = (False, self._started)
        self._initialized = not self._initial
        self._reporting = asyncio.Lock()
        self._deleted = asyncio.Event()
        self._grace_seconds: int = pod["spec"]["terminationGracePeriodSeconds"]

    def _runner(self, container: Json, restart_policy: str) -> ContainerRunner:
        log = log_file(self._state, self._namespace, self._name, container["name"])
        return ContainerRunner(container, restart_policy, self._launcher, log, self._report)

    def delete(self, grace_seconds: int) -> None:
        self._grace_seconds = grace_seconds
        self._deleted.set()
        for each in (*self._initial, *self._main):
            # Sidecars outlast the containers that they serve.
            if not (self._initialized and each in self._sidecars):
                each.stop(grace_seconds)

    async def run(self) -> None:
        self._launcher.folder.mkdir(parents=True)
        (self._state.logs / "pods").mkdir(exist_ok=True)
        if self._pod["status"]["phase"] == "Pending":
            await self._run_containers()
            await self._report("Failed" if any(e.exit_code for e in self._main) else "Succeeded")
        self.ended = True
        shutil.rmtree(self._launcher.folder)
        await self._deleted.wait()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self._pod["metadata"]["uid"]}}
        with suppress(ApiError):
            await self._kube.delete(PODS, self._namespace, self._name, options)

    async def _run_containers(self) -> None:
        async def run_main(container: ContainerRunner) -> None:
            await container.run()
            if any(each.exit_code is None for each in self._main):
                await self._report()

        async with asyncio.TaskGroup() as tasks:
            refreshing = tasks.create_task(self._launcher.volumes.follow())
            for each in self._initial:
                if each in self._sidecars:
                    tasks.create_task(each.run())
                    await each.started_or_ended.wait()
                    continue
                await each.run()
                if each.exit_code:
                    for main in self._main:
                        main.stop(0)
                    break
            else:
                self._initialized = True
            await asyncio.gather(*map(run_main, self._main))
            for each in self._sidecars:
                each.stop(self._grace_seconds)
            refreshing.cancel()

    def _status(self, phase: str | None) -> Json:
        ready = all(each.ready for each in (*self._sidecars, *self._main))
        if ready != self._ready[0]:
            self._ready = (ready, now())
        truths = {
            "PodScheduled": True,
            "Initialized": self._initialized,
            "ContainersReady": ready,
            "Ready": ready,
        }
        return {
            "phase": phase or ("Running" if all(e.has_run for e in self._main) else "Pending"),
            "startTime": self._started,
            "hostIP": self._state.host,
            "podIP": self.ip,
            "podIPs": [{"ip": self.ip}],
            "conditions": [
                {"type": type, "status": str(truth), "lastTransitionTime": self._ready[1]}
                for type, truth in truths.items()
            ],
            "initContainerStatuses": [each.status() for each in self._initial],
            "containerStatuses": [each.status() for each in self._main],
        }

    async def _report(self, final_phase: str | None = None) -> None:
        path = PODS.path(self._namespace, self._name, "status")
        # One after the other, so that an older status never overwrites a newer.
        async with self._reporting:
            while True:
                metadata = {"uid": self._pod["metadata"]["uid"]}
                body = {"metadata": metadata, "status": self._status(final_phase)}
                try:
                    # Strategic, so that the condition which marks an eviction stays.
                    await self._kube.call("PATCH", path, body, content_type=_STRATEGIC_MERGE)
                    return
                except ApiError as error:
                    # The pod is gone, or a new one has its name.
                    if isinstance(error, Gone | Conflict) or error.status == 422:
                        return
                await asyncio.sleep(RETRY_SECONDS)
