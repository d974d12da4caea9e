"""Whether a rollout has ended. A status counts only if it is about the latest of everything."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, get_args

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.commands import COMMANDS, annotation_of
from triton_lora.api.conditions import READY, STALLED
from triton_lora.api.pool import TritonPool
from triton_lora.api.recipe import Backend
from triton_lora.backends.registry import Defaults
from triton_lora.decide.observation import AdapterObservation, PoolView
from triton_lora.decide.ownership import STORE_TAKEN
from triton_lora.decide.revision.commands import VALUE_KEPT
from triton_lora.decide.revision.resolve import resolve

Verdict = Literal["RolledOut", "Progressing", "Paused", "Stalled", "Pending", "Deleting"]

EXIT_STALLED = 1
# 2 is for a wrong command line.
EXIT_UNFINISHED = 3


@dataclass(frozen=True)
class Standing:
    verdict: Verdict
    reason: str
    message: str


def standing_of(
    adapter: LoraAdapter,
    base: BaseModel | None = None,
    pool: TritonPool | None = None,
    defaults: Defaults | None = None,
) -> Standing:
    """`defaults` are the operator's, where the user may read them."""
    if adapter.metadata.deletion_timestamp:
        return Standing("Deleting", "Deleting", "The adapter is being deleted.")
    ready, stalled = adapter.status.condition(READY), adapter.status.condition(STALLED)
    news = unseen_change(adapter) or (base and pool and _unseen_base(adapter, base, pool, defaults))
    if news or ready is None:
        return Standing("Pending", "Pending", f"The operator has not yet seen {news or 'it'}.")
    if stalled and stalled.status == "True":
        return Standing("Stalled", stalled.reason, stalled.message)
    if ready.status == "True":
        return Standing("RolledOut", ready.reason, ready.message)
    waits = ready.reason in ("Paused", "Suspended")
    return Standing("Paused" if waits else "Progressing", ready.reason, ready.message)


def unseen_change(adapter: LoraAdapter) -> str | None:
    if adapter.status.observed_generation != adapter.metadata.generation:
        return "the latest spec"
    for command in COMMANDS:
        value = adapter.metadata.annotations.get(annotation_of(command))
        if value and value[:VALUE_KEPT] != getattr(adapter.status.acknowledged, command):
            return f"the request to {command}"
    return None


def _unseen_base(
    adapter: LoraAdapter, base: BaseModel, pool: TritonPool, defaults: Defaults | None
) -> str | None:
    """An edit of the base starts a rollout too, and leaves the adapter's generation alone."""
    ready = adapter.status.condition(READY)
    is_ready = ready is not None and ready.status == "True"
    reason = ready.reason if ready else None
    # Only the operator sees the other pools that claim a store.
    if (adapter.spec.suspend and not is_ready) or reason == STORE_TAKEN:
        return None

    def explains_status(backend: Backend) -> bool:
        seen = AdapterObservation(adapter, base, PoolView(pool), defaults=Defaults(backend))
        resolution = resolve(seen, datetime.now(UTC))
        # All that stops short of an inspection is one attempt, and differs only in its reason.
        obstacle = None if resolution.jobs else resolution.pending
        has_reason = obstacle is None or obstacle.reason == reason
        return has_reason and resolution.status.attempt == adapter.status.attempt

    # Any default will do where it is unknown, since a wrong guess would wait for ever.
    if any(map(explains_status, [defaults.backend] if defaults else get_args(Backend))):
        return None
    return f"the change to the BaseModel {base.name} or its pool"
