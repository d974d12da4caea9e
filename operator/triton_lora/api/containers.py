"""Reads a container's spec."""

import re

from triton_lora.api.model import Json

_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-)")
_SIDECAR = re.compile(r"(^|triton[-_]lora\s+)sidecar(\s|$)")


def command_line(container: Json) -> str:
    return " ".join((*container.get("command", []), *container.get("args", [])))


def gpus_of(container: Json) -> dict[str, int]:
    """Returns the GPUs that a container asks for, by resource: whole, shared or MIG slices."""
    resources = container.get("resources") or {}
    asked = (resources.get("requests") or {}) | (resources.get("limits") or {})
    counts = {name: str(count) for name, count in asked.items() if _RESOURCE.match(name)}
    return {name: int(e) for name, e in counts.items() if e.isdecimal() and int(e)}


def is_sidecar(container: Json) -> bool:
    """Whether this is the sidecar. Its command may omit the image's entry point, `triton-lora`."""
    return _SIDECAR.search(command_line(container)) is not None


def triton_container(pod: Json, port: int) -> Json:
    def likeness(container: Json) -> tuple[bool, ...]:
        ports = (each["containerPort"] for each in container.get("ports", []))
        named = ("tritonserver" in container["image"], "triton" in container["name"])
        return not is_sidecar(container), port in ports, *named

    containers: list[Json] = pod["spec"]["containers"]
    return max(containers, key=likeness)
