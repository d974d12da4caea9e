"""Starts, probes, restarts and stops one container."""

import asyncio
import os
import signal
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import psutil
from kubernetes.utils.quantity import parse_quantity

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.kube.client import ApiError
from triton_lora.sandbox.node.launch import Launch, Launcher
from triton_lora.sandbox.processes import log_tail, remove_shared_memory, start_process
from triton_lora.sandbox.state import SandboxState

RETRY_SECONDS = 1.0
_LONGEST_RESTART_PAUSE_SECONDS = 30


def log_file(state: SandboxState, namespace: str, pod: str, container: str) -> Path:
    return state.logs / "pods" / f"{namespace}_{pod}_{container}.log"


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class ContainerRunner:
    def __init__(
        self,
        spec: Json,
        restart_policy: str,
        launcher: Launcher,
        log: Path,
        report: Callable[[], Awaitable[None]],
    ) -> None:
        self.spec = spec
        self.ready = False
        self.has_run = False
        self.exit_code: int | None = None
        """Set once it will not run again."""
        self.started_or_ended = asyncio.Event()
        """Set once it has passed its start-up probe, or will not run again."""
        self._restart_policy = restart_policy
        self._launcher = launcher
        self._log = log
        self._report = report
        self._state: Json = {"waiting": {"reason": "PodInitializing"}}
        self._started = False
        self._restarts = 0
        self._stopping = asyncio.Event()
        self._grace_seconds = 0

    def status(self) -> Json:
        return {
            "name": self.spec["name"],
            "image": self.spec["image"],
            "imageID": "",
            "ready": self.ready,
            "started": self._started,
            "restartCount": self._restarts,
            "state": self._state,
        }

    def stop(self, grace_seconds: int) -> None:
        self._grace_seconds = grace_seconds
        self._stopping.set()

    async def run(self) -> None:
        """Runs it under its restart policy. The caller reports its final status."""
        exit: Json = {"exitCode": 137, "reason": "Error"}
        crashes = 0
        while not self._stopping.is_set():
            try:
                launch = await self._launcher.prepare(self.spec)
            except (Refusal, ApiError) as error:
                self._state = {"waiting": {"reason": error.reason, "message": error.message}}
                await self._report()
                await self._pause(RETRY_SECONDS)
                continue
            exit = await self._run_once(launch)
            self._state, self.ready, self._started = {"terminated": exit}, False, False
            policy, failed = self._restart_policy, exit["exitCode"] != 0
            again = policy == "Always" or (policy == "OnFailure" and failed)
            if self._stopping.is_set() or not again:
                break
            await self._report()
            # A container that was killed by hand restarts at once, without a back-off.
            was_killed = (exit["exitCode"], exit["reason"]) == (128 + signal.SIGKILL, "Error")
            crashes = 0 if was_killed else crashes + 1
            await self._pause(min(2 ** max(crashes - 1, 0) - 1, _LONGEST_RESTART_PAUSE_SECONDS))
            self._restarts += 1
        self._state, self.exit_code = {"terminated": exit}, exit["exitCode"]
        self.started_or_ended.set()

    async def _run_once(self, launch: Launch) -> Json:
        started = now()
        process = await start_process(launch.command, launch.environment, self._log, launch.folder)
        self._state, self.has_run = {"running": {"startedAt": started}}, True
        self._started = "startupProbe" not in self.spec
        self.ready = self._started and "readinessProbe" not in self.spec
        await self._report()
        work = [self._stop_when_told(process), self._follow_probes()]
        out_of_memory = asyncio.Event()
        if limit := self.spec["resources"].get("limits", {}).get("memory"):
            work.append(_limit_memory(process, limit, out_of_memory))
        helpers = [asyncio.create_task(each) for each in work]
        code = await process.wait()
        for helper in helpers:
            helper.cancel()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        remove_shared_memory(self._launcher.shared_memory_prefix(self.spec))

        message = log_tail(launch.result_file)
        falls_back = self.spec["terminationMessagePolicy"] == "FallbackToLogsOnError"
        return {
            "exitCode": code if code >= 0 else 128 - code,
            "reason": "OOMKilled" if out_of_memory.is_set() else "Error" if code else "Completed",
            "message": (message or (log_tail(self._log) if code and falls_back else ""))[-4096:],
            "startedAt": started,
            "finishedAt": now(),
        }

    async def _stop_when_told(self, process: asyncio.subprocess.Process) -> None:
        await self._stopping.wait()
        pre_stop = self.spec.get("lifecycle", {}).get("preStop", {})
        delay = min(pre_stop.get("sleep", {}).get("seconds", 0), self._grace_seconds)
        with suppress(ProcessLookupError):
            await asyncio.sleep(delay)
            process.terminate()
            await asyncio.sleep(self._grace_seconds - delay)
            process.kill()

    async def _follow_probes(self) -> None:
        if probe := self.spec.get("startupProbe"):
            async with aclosing(self._results(probe)) as results:
                while not await anext(results):
                    pass
            self._started, self.ready = True, "readinessProbe" not in self.spec
            await self._report()
        self.started_or_ended.set()
        if probe := self.spec.get("readinessProbe"):
            failures = 0
            async with aclosing(self._results(probe)) as results:
                async for passed in results:
                    failures = 0 if passed else failures + 1
                    ready = passed or (self.ready and failures < probe["failureThreshold"])
                    if ready != self.ready:
                        self.ready = ready
                        await self._report()

    async def _results(self, probe: Json) -> AsyncGenerator[bool]:
        request = probe.get("httpGet", {})
        named = {each.get("name"): each["containerPort"] for each in self.spec.get("ports", [])}
        host = request.get("host") or self._launcher.ip
        url = f"http://{host}:{named.get(request.get('port'), request.get('port'))}"
        timeout = aiohttp.ClientTimeout(probe["timeoutSeconds"])
        async with aiohttp.ClientSession(timeout=timeout) as session:
            while True:
                try:
                    async with session.get(url + request.get("path", "/")) as answer:
                        passed = answer.ok
                except (aiohttp.ClientError, TimeoutError):
                    passed = False
                yield passed
                await asyncio.sleep(probe["periodSeconds"])

    async def _pause(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), seconds)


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
