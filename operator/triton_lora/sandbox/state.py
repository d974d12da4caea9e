"""A sandbox's folder, and the random addresses and keys that it was given."""

import errno
import hashlib
import os
import secrets
import shlex
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from triton_lora.errors import Refusal
from triton_lora.sandbox.install import Toolchain
from triton_lora.store.s3 import Connection

STATE_FILE = "sandbox.json"
TRITON_PORTS = (8000, 8001, 8002)
REGION = "us-east-1"
# onnxruntime and Hugging Face's libraries report their use unless they are told not to.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
_SERVERS = ("api", "etcd", "etcd-peer", "node", "s3", "gateway")


class SandboxState(BaseModel):
    format: int = 1
    folder: Path
    toolchain: Toolchain
    network: str
    """The first three parts of a loopback range, so that sandboxes can run side by side."""
    ports: dict[str, int]
    s3_secret: str
    gpus: list[str] = []
    """GPU types. Each gets a further node that pretends to have such GPUs."""
    control_plane: Path | None = None
    """The folder with Kubernetes' programs, where they are not the toolchain's."""
    vllm: Path | None = None
    """The folder with the programs of a Python that has vLLM, which Triton then uses."""

    @classmethod
    def create(cls, folder: Path, toolchain: Toolchain, gpus: Sequence[str]) -> Self:
        network = f"127.{secrets.randbelow(200) + 20}.{secrets.randbelow(256)}"
        with ExitStack() as sockets:

            def bind(port: int) -> int:
                server = sockets.enter_context(socket.create_server((f"{network}.1", port)))
                return int(server.getsockname()[1])

            for port in TRITON_PORTS:
                try:
                    bind(port)
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
                    raise Refusal(
                        "PortInUse",
                        f"A program listens on port {port} of every address, and the sandbox's "
                        "Triton pods need that port: stop it, or bind it to 127.0.0.1 alone.",
                    ) from error
            ports = {name: bind(0) for name in _SERVERS}
        return cls(
            folder=folder,
            toolchain=toolchain,
            network=network,
            ports=ports,
            s3_secret=secrets.token_hex(16),
            gpus=list(gpus),
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / STATE_FILE).read_bytes())
        except (ValidationError, PermissionError, IsADirectoryError) as error:
            # The file may belong to another program, so nothing in the folder is deleted.
            raise Refusal(
                "FolderInUse",
                f"Cannot read {folder / STATE_FILE} as a sandbox's state: if the folder was a "
                "sandbox of yours, delete it, and otherwise name another.",
            ) from error

    def save(self) -> None:
        _write_private(self.folder / STATE_FILE, self.model_dump_json(indent=1))

    @property
    def host(self) -> str:
        return f"{self.network}.1"

    @property
    def data(self) -> Path:
        return self.folder / "data"

    @property
    def pki(self) -> Path:
        return self.data / "pki"

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def env_file(self) -> Path:
        return self.folder / "env"

    @property
    def kubeconfig(self) -> Path:
        return self.pki / "admin.kubeconfig"

    @property
    def shared_memory_prefix(self) -> str:
        return f"triton-lora-{self.network}-"

    def url(self, server: str) -> str:
        scheme = "http" if server in ("s3", "gateway") else "https"
        return f"{scheme}://{self.host}:{self.ports[server]}"

    @property
    def s3(self) -> Connection:
        return Connection(self.url("s3"), REGION, "sandbox", self.s3_secret)

    def secret_for(self, use: str) -> str:
        """Derives a secret. It is the same on every call, so a second apply changes nothing."""
        return hashlib.sha256(f"{use} {self.s3_secret}".encode()).hexdigest()

    @property
    def api_key(self) -> str:
        """The key of Triton's restricted API."""
        return self.secret_for("api")

    @property
    def no_proxy(self) -> str:
        # Many clients understand neither ranges nor prefixes here.
        ours = [f"{self.network}.{host}" for host in range(1, 255)]
        theirs = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        return ",".join([theirs, *ours] if theirs else ours)

    def environment(self) -> dict[str, str]:
        """Returns the variables that a user's shell needs, except PATH."""
        variables = {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.data / "kubectl-cache"),
            "AWS_ENDPOINT_URL": self.url("s3"),
            "AWS_ACCESS_KEY_ID": "sandbox",
            "AWS_SECRET_ACCESS_KEY": self.s3_secret,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "TRITON_API_KEY": self.api_key,
            "OPENAI_BASE_URL": f"{self.url('gateway')}/v1",
            "OPENAI_API_KEY": self.secret_for("gateway"),
            **NO_TELEMETRY,
        }
        if any(name.lower() in ("http_proxy", "https_proxy") for name in os.environ):
            variables |= {"no_proxy": self.no_proxy, "NO_PROXY": self.no_proxy}
        return variables

    def write_env_file(self) -> None:
        # Links, because the toolchain's own folder would also put its Python first on PATH.
        tools = self.data / "bin"
        tools.mkdir()
        for program in ("kubectl", "helm"):
            (tools / program).symlink_to(self.toolchain.bin / program)
        for program in ("triton-lora", "kubectl-triton_lora"):
            if (installed := Path(sys.executable).with_name(program)).exists():
                (tools / program).symlink_to(installed)
        lines = [
            f"export {name}={shlex.quote(value)}" for name, value in self.environment().items()
        ]
        lines += [f'export PATH={shlex.quote(str(tools))}:"$PATH"', "unset AWS_SESSION_TOKEN"]
        _write_private(self.env_file, "\n".join(lines) + "\n")


def _write_private(path: Path, text: str) -> None:
    path.touch(mode=0o600)
    path.write_text(text)
