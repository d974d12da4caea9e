"""Turns a container's spec into a command line and an environment.

There are no images and no mounts. A command names a local program. An argument, a flag's value or
a variable that starts with a mount's path is rewritten to the folder that stands in for it.
"""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.kube.client import Kind, Kube
from triton_lora.sandbox.install import vllm_variables
from triton_lora.sandbox.node.volumes import Volumes, read_data
from triton_lora.sandbox.pki import write_kubeconfig
from triton_lora.sandbox.state import NO_TELEMETRY, SandboxState

_SERVICE_ACCOUNTS = Kind("v1", "serviceaccounts")
# Pods inherit this machine's proxy, certificate and Hub settings, or they could not download.
_INHERITED = re.compile(
    r"(?i:https?_proxy)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL|AWS)_CA_BUNDLE|HF_ENDPOINT|HF_HUB_\w+"
    r"|OPENBLAS_\w+"
)
_TOKEN_SECONDS = 365 * 24 * 3600


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str]
    result_file: Path

    @property
    def folder(self) -> Path:
        return self.result_file.parent


class Launcher:
    def __init__(self, kube: Kube, state: SandboxState, pod: Json, ip: str) -> None:
        self.ip = ip
        self.folder = state.data / "pods" / pod["metadata"]["uid"]
        self._kube = kube
        self._state = state
        self._pod = pod
        commands = (each.get("command", [""])[0] for each in pod["spec"]["containers"])
        has_triton = any(Path(each).name == "tritonserver" for each in commands)
        self.volumes = Volumes(kube, pod, self._plain(self.folder) if has_triton else self.folder)

    def shared_memory_prefix(self, container: Json) -> str:
        return (
            f"{self._state.shared_memory_prefix}{self._pod['metadata']['uid']}-{container['name']}."
        )

    async def prepare(self, container: Json) -> Launch:
        """Returns how to start it. Raises a Refusal whose reason is the one to wait with."""
        state, pod = self._state, self._pod
        is_first = container["name"] == pod["spec"]["containers"][0]["name"]
        folder = self.folder if is_first else self.folder / f".{container['name']}"
        folder.mkdir(exist_ok=True)
        result_file = folder / "termination-log"
        places = await self.volumes.mounts(container)
        places[container["terminationMessagePath"]] = result_file

        def placed(text: str) -> str:
            inside = (path for path in places if text == path or text.startswith(f"{path}/"))
            if path := max(inside, key=len, default=None):
                return f"{places[path]}{text.removeprefix(path)}"
            flag = re.fullmatch(r"(--[-\w]+=)(/.*)", text)
            return flag[1] + placed(flag[2]) if flag else text

        variables = await self._variables(container)
        words = container.get("command", []) + container.get("args", [])
        arguments = [placed(_expanded(word, variables)) for word in words]
        program, extra = self._program(container, arguments[0] if "command" in container else "")
        environment = {k: value for k, value in os.environ.items() if _INHERITED.fullmatch(k)}
        environment |= {
            "PATH": f"{state.toolchain.bin}:/usr/bin:/bin",
            "HOME": str(folder),
            "TMPDIR": str(folder),
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": state.no_proxy,
            **NO_TELEMETRY,
            **extra,
            **await _api_access(self._kube, state, pod, folder),
            **{name: placed(value) for name, value in variables.items()},
        }
        return Launch(program + arguments[1:], environment, result_file)

    def _plain(self, path: Path) -> Path:
        # The python backend pastes paths into a shell command, and the user's may hold a space.
        # The sandbox's folder is this process's working directory, so /proc has a safe name for it.
        return Path(f"/proc/{os.getpid()}/cwd") / path.relative_to(self._state.folder)

    def _program(self, container: Json, command: str) -> tuple[list[str], dict[str, str]]:
        name, toolchain = Path(command).name, self._state.toolchain
        if name == "triton-lora":
            # Pods share this machine's ports, so the sidecar must keep to its pod's address.
            return [sys.executable, "-m", "triton_lora"], {"POD_IP": self.ip}
        if command == "python":
            # As in our images, it is the Python that has this package.
            return [sys.executable], {}
        if name == "tritonserver":
            vllm = self._state.vllm
            prefix = f"shm-region-prefix-name={self.shared_memory_prefix(container)}"
            flags = [
                f"--backend-directory={self._plain(self._state.data)}/backends",
                f"--backend-config=python,{prefix}",
                *(f"--{protocol}-address={self.ip}" for protocol in ("http", "grpc", "metrics")),
            ]
            return [str(toolchain.triton / "bin" / name), *flags], {
                "LD_LIBRARY_PATH": str(toolchain.prefix / "lib"),
                "TRITON_AWS_MOUNT_DIRECTORY": str(self._plain(self.folder)),
                **(vllm_variables(vllm, self._plain(self._state.data)) if vllm else {}),
            }
        if found := shutil.which(command, path=f"{toolchain.bin}:/usr/bin:/bin"):
            return [found], {}
        raise Refusal(
            "ErrImageNeverPull",
            "The sandbox has no images: give the container a command that exists on this machine.",
        )

    async def _variables(self, container: Json) -> dict[str, str]:
        metadata = self._pod["metadata"]
        fields = {f"metadata.{name}": metadata[name] for name in ("name", "namespace", "uid")}
        fields |= {"status.podIP": self.ip, "spec.nodeName": self._pod["spec"]["nodeName"]}

        async def read(reference: Json, secret: bool) -> dict[str, str]:
            name, optional = reference["name"], reference.get("optional", False)
            data = await read_data(self._kube, metadata["namespace"], name, secret, optional)
            return {key: value.decode() for key, value in data.items()}

        variables: dict[str, str] = {}
        for source in container.get("envFrom", []):
            values = await read(
                source.get("secretRef") or source["configMapRef"], "secretRef" in source
            )
            variables |= {source.get("prefix", "") + key: value for key, value in values.items()}
        for entry in container.get("env", []):
            origin = entry.get("valueFrom", {})
            if reference := origin.get("secretKeyRef") or origin.get("configMapKeyRef"):
                value = (await read(reference, "secretKeyRef" in origin)).get(reference["key"], "")
            elif "fieldRef" in origin:
                value = fields.get(origin["fieldRef"]["fieldPath"], "")
            else:
                value = _expanded(entry.get("value", ""), variables)
            variables[entry["name"]] = value
        return variables


def _expanded(text: str, variables: dict[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        return variables.get(match[1], match[0]) if match[1] else "$"

    return re.sub(r"\$\$|\$\(([^)]+)\)", value, text)


async def _api_access(kube: Kube, state: SandboxState, pod: Json, folder: Path) -> dict[str, str]:
    """Writes a kubeconfig with the service account's token, so that RBAC applies to the pod."""
    spec, namespace = pod["spec"], pod["metadata"]["namespace"]
    if not any(each["name"].startswith("kube-api-access-") for each in spec.get("volumes", [])):
        return {}
    path = _SERVICE_ACCOUNTS.path(namespace, spec["serviceAccountName"], "token")
    answer = await kube.call("POST", path, {"spec": {"expirationSeconds": _TOKEN_SECONDS}})
    write_kubeconfig(state, folder / "kubeconfig", {"token": answer["status"]["token"]})
    return {"KUBECONFIG": str(folder / "kubeconfig")}
