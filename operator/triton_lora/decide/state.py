"""One state per object, and the conditions that it is shown as."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from difflib import get_close_matches
from typing import Literal, Self

from triton_lora.api.conditions import READY, RECONCILING, STALLED, Condition, Failure
from triton_lora.api.resource import Resource
from triton_lora.errors import TritonLoraError

_MESSAGE_LIMIT = 2000


@dataclass(frozen=True)
class State:
    kind: Literal["ready", "progressing", "troubled", "stalled"]
    """`troubled`: held up by a fault that may pass. `stalled`: it needs a person."""
    reason: str
    message: str
    job: str | None = None
    """The Job that it waits for."""

    @classmethod
    def stalled_by(cls, cause: Failure | TritonLoraError) -> Self:
        return cls("stalled", cause.reason, cause.message)

    @classmethod
    def troubled_by(cls, cause: Failure | TritonLoraError) -> Self:
        return cls("troubled", cause.reason, cause.message)


def failure_of(error: TritonLoraError) -> Failure:
    return Failure(reason=error.reason, message=error.message[:_MESSAGE_LIMIT])


def conditions_for(resource: Resource, state: State, now: datetime) -> list[Condition]:
    status: Literal["True", "False"] = "True" if state.kind == "ready" else "False"
    conditions = [condition(resource, READY, status, state.reason, state.message, now)]
    if state.kind != "ready":
        type = STALLED if state.kind == "stalled" else RECONCILING
        conditions.append(condition(resource, type, "True", state.reason, state.message, now))
    return conditions


def condition(
    resource: Resource,
    type: str,
    status: Literal["True", "False", "Unknown"],
    reason: str,
    message: str,
    now: datetime,
) -> Condition:
    before = resource.status.condition(type)
    return Condition(
        type=type,
        status=status,
        reason=reason,
        message=message[:_MESSAGE_LIMIT],
        observed_generation=resource.metadata.generation,
        last_transition_time=before.last_transition_time
        if before and before.status == status
        else now,
    )


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def did_you_mean(name: str, known: Sequence[str]) -> str:
    """Returns a sentence to append, or nothing."""
    close = get_close_matches(name, known, n=1, cutoff=0.75)
    return f" Did you mean {close[0]}?" if close else ""


def pool_missing(name: str) -> State:
    return State("troubled", "PoolNotFound", f"Waiting for the TritonPool {name} to be created.")
