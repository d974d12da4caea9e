"""Reads a container's spec."""

import re
import shlex
from dataclasses import dataclass
from functools import lru_cache

from triton_lora.api.model import Json

_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-)")
_SIDECAR = re.compile(r"(^|triton[-_]lora\s+)sidecar(\s|$)")


def command_line(container: Json) -> str:
    return " ".join((*container.get("command", []), *container.get("args", [])))


def containers_of(pod: Json) -> list[Json]:
    return [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]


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


@dataclass(frozen=True)
class CommandLine:
    """A container's flags, as far as its spec shows them."""

    words: list[str]

    @classmethod
    def of(cls, container: Json) -> "CommandLine":
        variables = {e["name"]: e["value"] for e in container.get("env", []) if "value" in e}
        words: list[str] = []
        for part in (*container.get("command", []), *container.get("args", [])):
            text = re.sub(r"\$[({]?(\w+)[)}]?", lambda m: variables.get(m[1], m[0]), part)
            words += _words_in(text)
        return cls(words)

    def given(self, *flags: str) -> list[str]:
        """Returns the flags' values as written, including variables that could not be expanded."""
        found = []
        for word, following in zip(self.words, [*self.words[1:], ""], strict=False):
            name, equals, value = word.partition("=")
            if name in flags:
                found.append(value if equals else following)
        return found

    def values(self, *flags: str) -> list[str] | None:
        """Returns the flags' values, or None if a script or a variable may supply them."""
        if found := self.given(*flags):
            return None if any("$" in each for each in found) else found
        return [] if self.is_whole else None

    def is_on(self, flag: str, default: bool = False) -> bool:
        """Reads a boolean flag as Triton does. An unexpanded variable counts as the default."""
        values = self.given(flag)
        return _BOOLEANS.get(values[-1].lower(), default) if values else default

    @property
    def is_whole(self) -> bool:
        """Whether the spec shows every flag, because it starts `tritonserver` directly."""
        is_direct = any(word.rpartition("/")[2] == "tritonserver" for word in self.words)
        return is_direct and not any(word.startswith("$") for word in self.words)


@lru_cache(maxsize=256)
def _words_in(text: str) -> tuple[str, ...]:
    lexer = shlex.shlex(text.replace("\\\n", " "), posix=True, punctuation_chars=";&|")
    lexer.whitespace_split = True
    try:
        return tuple(lexer)
    except ValueError:
        return tuple(text.split())
