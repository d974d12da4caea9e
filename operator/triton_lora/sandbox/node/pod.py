"""One pod's life: start, probe, restart, stop, and its status all along."""

import asyncio
import os
import shutil
import signal
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import psutil
from kubernetes.utils.quantity import parse_quantity

from triton_lora.api.model import Json
from triton_lora.clients.kube import PODS, ApiError, Conflict, Gone, Kube
from triton_lora.errors import Refusal
from triton_lora.sandbox.node.launch import Launch, prepare, shared_memory_prefix
from triton_lora.sandbox.processes import log_tail, remove_shared_memory, start_process
from triton_lora.sandbox.state import SandboxState

_RETRY_SECONDS = 1.0
_STRATEGIC_MERGE = "application/strategic-merge-patch+json"
_LONGEST_RESTART_PAUSE_SECONDS = 30


def log_file(state: SandboxState, namespace: str, pod: str) -> Path:
    return state.logs / "pods" / f"{namespace}_{pod}.log"


class PodRunner:
    def __init__(self, kube: Kube, state: SandboxState, pod: Json, ip: str) -> None:
        self.ip = ip
        self.ended = False
        self._kube = kube
        self._state = state
        self._pod = pod
        self._container: Json = pod["spec"]["containers"][0]
        self._namespace, self._name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        self._folder = state.data / "pods" / pod["metadata"]["uid"]
        self._log = log_file(state, self._namespace, self._name)
        self._started = _now()
        self._restarts = 0
        self._ready = (False, self._started)
        self._deleted = asyncio.Event()
        self._grace_seconds = 0

    def delete(self, grace_seconds: int) -> None:
        self._grace_seconds = grace_seconds
        self._deleted.set()

    async def run(self) -> None:
        self._folder.mkdir(parents=True)
        self._log.parent.mkdir(exist_ok=True)
        if self._pod["status"]["phase"] == "Pending":
            await self._run_container()
        self.ended = True
        shutil.rmtree(self._folder)
        await self._deleted.wait()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self._pod["metadata"]["uid"]}}
        with suppress(ApiError):
            await self._kube.delete(PODS, self._namespace, self._name, options)

    async def _run_container(self) -> None:
        phase = "Pending"
        while not self._deleted.is_set():
            try:
                launch = await prepare(self._kube, self._state, self._pod, self.ip, self._folder)
            except (Refusal, ApiError) as error:
                waiting = {"reason": error.reason, "message": error.message}
                await self._report(phase, {"waiting": waiting})
                await self._pause(_RETRY_SECONDS)
                continue
            phase, exit = "Running", await self._run_once(launch)
            policy, failed = self._pod["spec"]["restartPolicy"], exit["exitCode"] != 0
            again = policy == "Always" or (policy == "OnFailure" and failed)
            if self._deleted.is_set() or not again:
                await self._report("Failed" if failed else "Succeeded", {"terminated": exit})
                return
            await self._report(phase, {"terminated": exit})
            await self._pause(min(2**self._restarts - 1, _LONGEST_RESTART_PAUSE_SECONDS))
            self._restarts += 1
        await self._report("Failed", {"terminated": {"exitCode": 137, "reason": "Error"}})

    async def _run_once(self, launch: Launch) -> Json:
        started = _now()
        process = await start_process(launch.command, launch.environment, self._log, self._folder)
        running = {"running": {"startedAt": started}}
        await self._report("Running", running, ready="readinessProbe" not in self._container)
        helpers = [asyncio.create_task(self._stop_on_deletion(process))]
        if probe := self._container.get("readinessProbe"):
            helpers.append(asyncio.create_task(self._probe(probe, running)))
        out_of_memory = asyncio.Event()
        if limit := self._container["resources"].get("limits", {}).get("memory"):
            helpers.append(asyncio.create_task(_limit_memory(process, limit, out_of_memory)))
        code = await process.wait()
        for helper in helpers:
            helper.cancel()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        remove_shared_memory(shared_memory_prefix(self._state, self._pod))

        message = log_tail(launch.result_file)
        falls_back = self._container["terminationMessagePolicy"] == "FallbackToLogsOnError"
        return {
            "exitCode": code if code >= 0 else 128 - code,
            "reason": "OOMKilled" if out_of_memory.is_set() else "Error" if code else "Completed",
            "message": (message or (log_tail(self._log) if code and falls_back else ""))[-4096:],
            "startedAt": started,
            "finishedAt": _now(),
        }

    async def _stop_on_deletion(self, process: asyncio.subprocess.Process) -> None:
        await self._deleted.wait()
        pre_stop = self._container.get("lifecycle", {}).get("preStop", {})
        delay = min(pre_stop.get("sleep", {}).get("seconds", 0), self._grace_seconds)
        with suppress(ProcessLookupError):
            await asyncio.sleep(delay)
            process.terminate()
            await asyncio.sleep(self._grace_seconds - delay)
            process.kill()

    async def _probe(self, probe: Json, running: Json) -> None:
        request = probe.get("httpGet", {})
        named = {
            each.get("name"): each["containerPort"] for each in self._container.get("ports", [])
        }
        url = f"http://{self.ip}:{named.get(request.get('port'), request.get('port'))}"
        failures, timeout = 0, aiohttp.ClientTimeout(probe["timeoutSeconds"])
        async with aiohttp.ClientSession(timeout=timeout) as session:
            while True:
                try:
                    async with session.get(url + request.get("path", "/")) as answer:
                        passed = answer.ok
                except (aiohttp.ClientError, TimeoutError):
                    passed = False
                failures = 0 if passed else failures + 1
                ready = passed or (self._ready[0] and failures < probe["failureThreshold"])
                if ready != self._ready[0]:
                    await self._report("Running", running, ready)
                await asyncio.sleep(probe["periodSeconds"])

    async def _pause(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._deleted.wait(), seconds)

    async def _report(self, phase: str, container_state: Json, ready: bool = False) -> None:
        if ready != self._ready[0]:
            self._ready = (ready, _now())
        truths = {
            "PodScheduled": True,
            "Initialized": True,
            "ContainersReady": ready,
            "Ready": ready,
        }
        container = {
            "name": self._container["name"],
            "image": self._container["image"],
            "imageID": "",
            "ready": ready,
            "started": "running" in container_state,
            "restartCount": self._restarts,
            "state": container_state,
        }
        status = {
            "phase": phase,
            "startTime": self._started,
            "hostIP": self._state.host,
            "podIP": self.ip,
            "podIPs": [{"ip": self.ip}],
            "conditions": [
                {"type": type, "status": str(truth), "lastTransitionTime": self._ready[1]}
                for type, truth in truths.items()
            ],
            "containerStatuses": [container],
        }
        body = {"metadata": {"uid": self._pod["metadata"]["uid"]}, "status": status}
        path = PODS.path(self._namespace, self._name, "status")
        while True:
            try:
                # Strategic, so that the condition which marks an eviction stays.
                await self._kube.call("PATCH", path, body, content_type=_STRATEGIC_MERGE)
            except (Gone, Conflict):
                return
            except ApiError as error:
                if error.status == 422:
                    return
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                return


async def _limit_memory(
    process: asyncio.subprocess.Process, limit: str, exceeded: asyncio.Event
) -> None:
    with suppress(psutil.Error, ProcessLookupError):
        watched, allowed = psutil.Process(process.pid), parse_quantity(limit)
        # Mapped files do not count, since a kernel would drop them first.
        while (memory := watched.memory_info()).rss - memory.shared <= allowed:
            await asyncio.sleep(0.2)
        exceeded.set()
        process.kill()


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
