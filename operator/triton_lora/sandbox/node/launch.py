"""From a pod's spec to a command line and an environment.

There are no images and no mounts. A command names a local program, and an argument or variable
that starts with a mount's path is rewritten to the folder that stands in for it.
"""

import base64
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.clients.kube import SECRETS, Kind, Kube
from triton_lora.errors import Refusal
from triton_lora.sandbox.pki import write_kubeconfig
from triton_lora.sandbox.state import SandboxState

_CLAIMS = Kind("v1", "persistentvolumeclaims")
_CONFIG_MAPS = Kind("v1", "configmaps")
_SERVICE_ACCOUNTS = Kind("v1", "serviceaccounts")
_VOLUMES = Kind("v1", "persistentvolumes")
# How this machine reaches the network, which a real node's pods would know as well.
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


def shared_memory_prefix(state: SandboxState, pod: Json) -> str:
    return f"{state.shared_memory_prefix}{pod['metadata']['uid']}-"


async def prepare(kube: Kube, state: SandboxState, pod: Json, ip: str, folder: Path) -> Launch:
    """Raises a Refusal with the reason that the container waits for."""
    container = pod["spec"]["containers"][0]
    if len(pod["spec"]["containers"]) > 1 or pod["spec"].get("initContainers"):
        raise Refusal("CreateContainerError", "The sandbox runs pods of one container only.")
    result_file = folder / "termination-log"
    places = await _mounts(kube, pod, folder) | {container["terminationMessagePath"]: result_file}

    def placed(text: str) -> str:
        inside = (path for path in places if text == path or text.startswith(f"{path}/"))
        path = max(inside, key=len, default=None)
        return f"{places[path]}{text.removeprefix(path)}" if path else text

    variables = await _variables(kube, pod, ip)
    words = container.get("command", []) + container.get("args", [])
    arguments = [placed(_expanded(word, variables)) for word in words]
    program, extra = _program(
        state, pod, ip, arguments[0] if "command" in container else "", folder
    )
    environment = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    environment |= {
        "PATH": f"{state.toolchain.bin}:/usr/bin:/bin",
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": state.no_proxy,
        **extra,
        **await _api_access(kube, state, pod, folder),
        **{name: placed(value) for name, value in variables.items()},
    }
    return Launch(program + arguments[1:], environment, result_file)


def _program(
    state: SandboxState, pod: Json, ip: str, command: str, folder: Path
) -> tuple[list[str], dict[str, str]]:
    name, toolchain = Path(command).name, state.toolchain
    if name == "triton-lora":
        return [sys.executable, "-m", "triton_lora"], {}
    if name == "tritonserver":
        prefix = f"shm-region-prefix-name={shared_memory_prefix(state, pod)}"
        # The python backend pastes paths into a shell command, and the user's may hold a space.
        # This process works in the sandbox's folder, so it has a plain name for it.
        plain = Path(f"/proc/{os.getpid()}/cwd")
        flags = [
            f"--backend-directory={plain / state.data.name}/backends",
            f"--backend-config=python,{prefix}",
            *(f"--{protocol}-address={ip}" for protocol in ("http", "grpc", "metrics")),
        ]
        return [str(toolchain.triton / "bin" / name), *flags], {
            "LD_LIBRARY_PATH": str(toolchain.prefix / "lib"),
            "TRITON_AWS_MOUNT_DIRECTORY": str(plain / folder.relative_to(state.folder)),
        }
    if found := shutil.which(command, path=f"{toolchain.bin}:/usr/bin:/bin"):
        return [found], {}
    raise Refusal(
        "ErrImageNeverPull",
        "The sandbox has no images: give the container a command that exists on this machine.",
    )


async def _mounts(kube: Kube, pod: Json, folder: Path) -> dict[str, Path]:
    sources = {}
    for volume in pod["spec"].get("volumes", []):
        name, spec = volume["name"], volume
        if reference := volume.get("persistentVolumeClaim"):
            claim = await kube.get(_CLAIMS, pod["metadata"]["namespace"], reference["claimName"])
            bound = claim and await kube.get(_VOLUMES, None, claim["spec"]["volumeName"])
            spec = bound["spec"] if bound else {}
        if "hostPath" in spec:
            sources[name] = Path(spec["hostPath"]["path"])
        elif "emptyDir" in spec:
            sources[name] = folder / name
            sources[name].mkdir(exist_ok=True)
        elif not name.startswith("kube-api-access-"):
            raise Refusal("CreateContainerError", "The sandbox has hostPath and emptyDir only.")
    mounts = pod["spec"]["containers"][0].get("volumeMounts", [])
    return {each["mountPath"]: sources[each["name"]] for each in mounts if each["name"] in sources}


async def _variables(kube: Kube, pod: Json, ip: str) -> dict[str, str]:
    metadata, container = pod["metadata"], pod["spec"]["containers"][0]
    fields = {f"metadata.{name}": metadata[name] for name in ("name", "namespace", "uid")}
    fields |= {"status.podIP": ip, "spec.nodeName": pod["spec"]["nodeName"]}

    async def read(reference: Json, secret: bool) -> dict[str, str]:
        kind = SECRETS if secret else _CONFIG_MAPS
        found = await kube.get(kind, metadata["namespace"], reference["name"])
        if found is None and not reference.get("optional"):
            missing = f'{kind.plural[:-1]} "{reference["name"]}" not found'
            raise Refusal("CreateContainerConfigError", missing)
        data = (found or {}).get("data", {})
        return {k: base64.b64decode(v).decode() if secret else v for k, v in data.items()}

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
    """The service account's own token, so that RBAC applies as it would in a cluster."""
    spec, namespace = pod["spec"], pod["metadata"]["namespace"]
    if not any(each["name"].startswith("kube-api-access-") for each in spec.get("volumes", [])):
        return {}
    path = _SERVICE_ACCOUNTS.path(namespace, spec["serviceAccountName"], "token")
    answer = await kube.call("POST", path, {"spec": {"expirationSeconds": _TOKEN_SECONDS}})
    write_kubeconfig(state, folder / "kubeconfig", {"token": answer["status"]["token"]})
    return {"KUBECONFIG": str(folder / "kubeconfig")}
