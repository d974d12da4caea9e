"""Conditions in the form that kstatus, and so Flux, Helm and `kubectl wait`, understand."""

from typing import Annotated, Literal

from pydantic import Field

from triton_lora.api.model import Model, Time

READY = "Ready"
AVAILABLE = "Available"
RECONCILING = "Reconciling"
STALLED = "Stalled"
PREBUILT = "Prebuilt"
_KEYED_BY_TYPE = Field(
    json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
)


class Condition(Model):
    type: str
    """Ready, Available, Reconciling, Stalled or Prebuilt."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause as one CamelCase word, for programs."""
    message: str
    """The cause and the fix, in plain text."""
    observed_generation: int
    """The generation of the spec that this condition describes."""
    last_transition_time: Time
    """When `status` last changed."""


class Failure(Model):
    reason: str
    """The cause as one CamelCase word."""
    message: str
    """The cause and the fix."""


class Status(Model):
    # kstatus treats an object with no status as healthy, so a new one starts behind its spec.
    observed_generation: int = -1
    """The generation of the spec that this status describes."""
    conditions: Annotated[list[Condition], _KEYED_BY_TYPE] = []
    """The standard conditions. While Ready is false, either Reconciling or Stalled is true."""

    def condition(self, type: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == type), None)
