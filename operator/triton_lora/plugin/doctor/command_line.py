"""A container's flags, as far as its spec shows them."""

import re
import shlex
from dataclasses import dataclass

from triton_lora.api.model import Json
from triton_lora.plugin.doctor.findings import Finding

_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


@dataclass(frozen=True)
class CommandLine:
    words: list[str]

    @classmethod
    def of(cls, container: Json) -> "CommandLine":
        variables = {e["name"]: e["value"] for e in container.get("env", []) if "value" in e}
        words = []
        for part in (*container.get("command", []), *container.get("args", [])):
            text = re.sub(r"\$[({]?(\w+)[)}]?", lambda m: variables.get(m[1], m[0]), part)
            lexer = shlex.shlex(text.replace("\\\n", " "), posix=True, punctuation_chars=";&|")
            lexer.whitespace_split = True
            try:
                words += list(lexer)
            except ValueError:
                words += text.split()
        return cls(words)

    def given(self, *flags: str) -> list[str]:
        """As they are written, with any variable that could not be filled in."""
        found = []
        for word, following in zip(self.words, [*self.words[1:], ""], strict=False):
            name, equals, value = word.partition("=")
            if name in flags:
                found.append(value if equals else following)
        return found

    def values(self, *flags: str) -> list[str] | None:
        """None where a script, the image or a variable may supply what is not seen here."""
        if found := self.given(*flags):
            return None if any("$" in each for each in found) else found
        return [] if self.is_whole else None

    def is_on(self, flag: str, default: bool = False) -> bool:
        """As Triton reads a boolean. A variable that is not filled in counts as the default."""
        values = self.given(flag)
        return _BOOLEANS.get(values[-1].lower(), default) if values else default

    @property
    def is_whole(self) -> bool:
        """Whether a flag that is not seen here is not given."""
        is_direct = any(word.rpartition("/")[2] == "tritonserver" for word in self.words)
        return is_direct and not any(word.startswith("$") for word in self.words)


def hidden(check: str, flag: str) -> Finding:
    message = f"A script or a variable starts Triton, so look for {flag} in it."
    return Finding(check=check, result="unknown", message=message)
