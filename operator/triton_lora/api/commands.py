"""The annotations that steer a rollout. Each new value acts once, on the revision that it names.

A value is `<revision>` or `<revision>/<anything>`, so that a command can be given again.
"""

import re
from typing import Literal

from triton_lora.api.model import GROUP, Model

Command = Literal["promote", "abort", "retry"]
COMMANDS: tuple[Command, ...] = ("promote", "abort", "retry")


def annotation_of(command: Command) -> str:
    return f"{GROUP}/{command}"


def revision_named_by(value: str) -> str | None:
    match = re.fullmatch(r"([0-9a-f]{12})(/.*)?", value, re.DOTALL)
    return match[1] if match else None


def is_full_promotion(value: str) -> bool:
    return value.split("/")[1:2] == ["full"]


class Acknowledged(Model):
    promote: str | None = None
    """The last value of the promote annotation that the operator acted on."""
    abort: str | None = None
    """The last value of the abort annotation that the operator acted on."""
    retry: str | None = None
    """The last value of the retry annotation that the operator acted on."""
    spec: str | None = None
    """Fingerprint of the spec, leaving out `replicas`, `suspend` and `deletionPolicy`."""
    edits: int = 0
    """The number of retries and of changes to the spec's fingerprint."""
