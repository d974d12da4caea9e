"""The parent of all of a sandbox's processes.

It reports each stage of the start on standard output, as JSON lines. It ends when standard input
closes, unless it has first read `detach` there.
"""

import asyncio
import fcntl
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from triton_lora.errors import Outage, TritonLoraError
from triton_lora.kube.client import Kube
from triton_lora.sandbox import control_plane, processes, workloads
from triton_lora.sandbox.kubectl import Kubectl
from triton_lora.sandbox.lifecycle import DETACH, LOCK_FILE
from triton_lora.sandbox.node.agent import NodeAgent
from triton_lora.sandbox.pki import create_pki
from triton_lora.sandbox.state import SandboxState
from triton_lora.store.model_store import ModelStore
from triton_lora.store.s3 import Bucket

_STAGE_SECONDS = 180
_RTX = "TRITON_LORA_TENSORRT_RTX"
_LLM_STAND_IN = "TRITON_LORA_LLM_STAND_IN"


class Supervisor:
    def __init__(self, state: SandboxState, tasks: asyncio.TaskGroup) -> None:
        self._state = state
        self._tasks = tasks
        self._kubectl = Kubectl(state)

    async def start(self) -> None:
        state, kubectl = self._state, self._kubectl
        _tell(stage="Starting etcd and the API server")
        create_pki(state)
        self._keep(control_plane.etcd(state))
        self._keep(control_plane.api_server(state))
        await self._until("The API server", lambda: kubectl("get", "--raw=/readyz"))

        _tell(stage="Installing the operator's chart")
        await asyncio.to_thread(self._install_chart)
        # Started after the CRDs exist, or its garbage collector would need 40 s to notice them.
        self._keep(control_plane.controller_manager(state))
        self._keep(control_plane.scheduler(state))
        agent = NodeAgent(await Kube.connect(str(state.kubeconfig)), state)
        await agent.register()
        self._tasks.create_task(agent.run())

        _tell(stage="Starting MinIO")
        await self._until("The default account", lambda: kubectl("get", "serviceaccount/default"))
        await asyncio.to_thread(
            kubectl.apply, workloads.store_secret(state), workloads.minio(state)
        )
        for bucket in workloads.BUCKETS:
            await self._until("MinIO", Bucket(bucket, state.s3).create)
        await asyncio.to_thread(ModelStore(workloads.STORE_URI, state.s3).check)

        _tell(stage="Starting two Triton replicas, the gateway and the operator")
        await asyncio.to_thread(
            kubectl.apply, *workloads.default_pool(state), *workloads.gateway(state)
        )
        for goal in (
            ("deployment/triton", "--for=jsonpath={.status.readyReplicas}=2"),
            ("tritonpool/triton", "--for=condition=Ready"),
            (f"deployment/{workloads.GATEWAY}", "--for=jsonpath={.status.readyReplicas}=1"),
        ):
            await asyncio.to_thread(kubectl, "wait", *goal, f"--timeout={_STAGE_SECONDS}s")
        state.write_env_file()
        _tell(ready=True)

    def _install_chart(self) -> None:
        packaged = Path(__file__).with_name("chart")
        in_checkout = Path(__file__).parents[3] / "charts" / "triton-lora-operator"
        switches = [_LLM_STAND_IN, _RTX] if os.environ.get(_RTX) == "1" else [_LLM_STAND_IN]
        values = {
            "replicas": 1,
            "defaultBackend": "onnxruntime",
            "extraEnv": [{"name": name, "value": "1"} for name in switches],
        }
        chart = packaged if packaged.exists() else in_checkout
        arguments = ("install", "triton-lora-operator", str(chart), "--values=-")
        self._kubectl(*arguments, text=json.dumps(values), program="helm")
        self._kubectl("wait", "crd", "--all", "--for=condition=Established")

    def _keep(self, command: list[str]) -> None:
        async def run() -> None:
            name, state = command[0], self._state
            log = state.logs / f"{name}.log"
            own = state.control_plane if name.startswith("kube-") else None
            program = [str((own or state.toolchain.bin) / name), *command[1:]]
            code = -signal.SIGKILL
            # Restarted after a kill, as a static pod is. After any other end it would fail again.
            while code == -signal.SIGKILL:
                code = await (await processes.start_process(program, {}, log, state.data)).wait()
            raise Outage("SandboxFailed", f"{name} has ended:\n{processes.log_tail(log)}")

        self._tasks.create_task(run())

    @staticmethod
    async def _until(what: str, attempt: Callable[[], object]) -> None:
        deadline = asyncio.get_running_loop().time() + _STAGE_SECONDS
        while True:
            try:
                await asyncio.to_thread(attempt)
                return
            except Outage as error:
                if asyncio.get_running_loop().time() > deadline:
                    raise Outage("SandboxFailed", f"{what} did not come up: {error}") from error
            await asyncio.sleep(0.2)


def _tell(**news: object) -> None:
    with suppress(BrokenPipeError):
        print(json.dumps(news), flush=True)


async def _supervise(state: SandboxState) -> None:
    def end() -> None:
        processes.end_own_session(state.shared_memory_prefix)

    def on_input() -> None:
        loop.remove_reader(0)
        if os.read(0, len(DETACH)) != DETACH.encode():
            end()

    loop = asyncio.get_running_loop()
    loop.add_reader(0, on_input)
    for stop in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(stop, end)
    try:
        async with asyncio.TaskGroup() as tasks:
            await Supervisor(state, tasks).start()
    except* Exception as errors:
        logging.exception("The sandbox has failed")
        error = errors.exceptions[0]
        _tell(error=str(error) if isinstance(error, TritonLoraError) else repr(error))
    end()


def main(folder: Path) -> None:
    state = SandboxState.load(folder)
    with (folder / LOCK_FILE).open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lock.truncate()
        print(os.getpid(), file=lock, flush=True)
        # The janitor shares the lock, which is therefore held until every process is gone.
        janitor = [sys.executable, "-m", processes.__name__, state.shared_memory_prefix]
        with subprocess.Popen(
            janitor, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=[lock.fileno()]
        ):
            asyncio.run(_supervise(state))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
