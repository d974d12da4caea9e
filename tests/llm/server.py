"""A real Triton of a test's own, on loopback, with no cluster around it."""

import ctypes
import json
import os
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import tritonclient.grpc as grpc_client
import urllib3
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from triton_lora.identity.names import ENGINE_PREFIX
from triton_lora.sandbox import processes
from triton_lora.sandbox.install import install_toolchain, install_vllm, vllm_variables
from triton_lora.sandbox.stand_ins.backends import write_backends

EXPLICIT = (
    "--model-control-mode=explicit",
    "--strict-readiness=false",
    "--disable-auto-complete-config",
    "--exit-timeout-secs=5",
)
_PORTS = {"http": 18000, "grpc": 18001, "metrics": 18002}
_START_SECONDS = 300
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Server:
    http: str
    """As host:port, like `grpc`."""
    grpc: str
    client: grpc_client.InferenceServerClient
    pid: int
    log_file: Path

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def stream(self, model, tensors, request_id="", outputs=None) -> Iterator[dict]:
        """Each response's arrays. Tensors have their batch dimension, or are InferInputs."""
        with grpc_client.InferenceServerClient(self.grpc, channel_args=_CHANNEL) as client:
            yield from stream(client, model, tensors, request_id, outputs)

    def generate(self, model: str, prompt: str, max_tokens: int, **more) -> dict:
        """Over HTTP, as the docs tell users to. Raises RuntimeError with Triton's message."""
        body = {"text_input": prompt, "max_tokens": max_tokens, **more}
        url = f"http://{self.http}/v2/models/{model}/generate"
        answer = urllib3.request("POST", url, json=body, timeout=120, retries=False)
        if answer.status != 200:
            raise RuntimeError(json.loads(answer.data)["error"])
        return answer.json()


_CHANNEL = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


def stream(client, model, tensors, request_id="", outputs=None) -> Iterator[dict]:
    """On a client that has no stream open. Closing the iterator early cancels the request."""
    results = SimpleQueue()
    client.start_stream(lambda result, error: results.put(error or result))
    try:
        client.async_stream_infer(
            model,
            [as_input(name, value) for name, value in tensors.items()],
            outputs=outputs and [grpc_client.InferRequestedOutput(name) for name in outputs],
            request_id=request_id,
            enable_empty_final_response=True,
        )
        while True:
            if isinstance(result := results.get(timeout=120), Exception):
                raise result
            response = result.get_response()
            if response.outputs:
                yield {each.name: result.as_numpy(each.name) for each in response.outputs}
            if response.parameters["triton_final_response"].bool_param:
                return
    finally:
        client.stop_stream(cancel_requests=True)


def as_input(name, value) -> grpc_client.InferInput:
    if isinstance(value, grpc_client.InferInput):
        return value
    array = np.asarray(value)
    tensor = grpc_client.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return tensor.set_data_from_numpy(array)


@contextmanager
def slow_engines(*repositories: Path) -> Iterator[None]:
    """Keeps a long answer of the stand-ins from ending by itself before it is cancelled."""
    files = [model / "slow" for each in repositories for model in each.glob(f"{ENGINE_PREFIX}*")]
    assert files
    for file in files:
        file.touch()
    try:
        yield
    finally:
        for file in files:
            file.unlink()


@contextmanager
def triton_server(
    repository: Path | None, flags: Sequence[str] = EXPLICIT, program: str | None = None, vllm=False
) -> Iterator[Server]:
    """Without `repository`, the flags name it.

    It is the sandbox's Triton with the stand-in backends, or `program` with its own.
    """
    host = (
        f"127.{secrets.randbelow(30) + 220}.{secrets.randbelow(256)}.{secrets.randbelow(250) + 1}"
    )
    shared_memory = f"triton-lora-{host}-"
    with tempfile.TemporaryDirectory() as scratch:
        command, environment = [program], dict(os.environ)
        if program is None:
            toolchain = install_toolchain()
            write_backends(toolchain, backends := Path(scratch, "backends"))
            command = [toolchain.triton / "bin" / "tritonserver", f"--backend-directory={backends}"]
            environment = {
                "PATH": f"{toolchain.bin}:/usr/bin:/bin",
                "LD_LIBRARY_PATH": str(toolchain.prefix / "lib"),
                "OPENBLAS_NUM_THREADS": "1",
            } | {name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")}
            if vllm:
                environment |= vllm_variables(install_vllm(toolchain), Path(scratch))
        command += [f"--model-repository={repository}"] if repository else []
        command += [*flags, f"--backend-config=python,shm-region-prefix-name={shared_memory}"]
        for protocol, port in _PORTS.items():
            command += [f"--{protocol}-address={host}", f"--{protocol}-port={port}"]
        log, prctl = Path(scratch, "triton.log"), ctypes.CDLL(None).prctl
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                env=environment | {"AWS_EC2_METADATA_DISABLED": "true", "TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        try:
            http, grpc = (f"{host}:{_PORTS[protocol]}" for protocol in ("http", "grpc"))
            with grpc_client.InferenceServerClient(grpc, channel_args=_CHANNEL) as client:
                server = Server(http, grpc, client, process.pid, log)
                _wait_until_it_answers(server, process)
                yield server
        except BaseException:
            print(f"Triton's log ends with:\n{processes.log_tail(log, 60)}")
            raise
        finally:
            processes.kill_session(process.pid, shared_memory)
            process.wait()


def _wait_until_it_answers(server, process):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(InferenceServerException, urllib3.exceptions.HTTPError):
            server.client.is_server_live(client_timeout=5)
            urllib3.request("GET", f"http://{server.http}/v2/health/live", retries=False, timeout=5)
            return
        time.sleep(0.05)
    raise RuntimeError(f"Triton did not start:\n{processes.log_tail(server.log_file, 40)}")
