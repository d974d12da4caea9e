"""The state of a rollout. Status counts only once the operator has seen the latest changes."""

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
class RolloutState:
    verdict: Verdict
    reason: str
    message: str


def rollout_state(
    adapter: LoraAdapter,
    base: BaseModel | None = None,
    pool: TritonPool | None = None,
    defaults: Defaults | None = None,
) -> RolloutState:
    """`defaults` are the operator's settings, if the user may read them."""
    if adapter.metadata.deletion_timestamp:
        return RolloutState("Deleting", "Deleting", "The adapter is being deleted.")
    ready, stalled = adapter.status.condition(READY), adapter.status.condition(STALLED)
    news = unseen_change(adapter) or (base and pool and _unseen_base(adapter, base, pool, defaults))
    if news or ready is None:
        return RolloutState("Pending", "Pending", f"The operator has not yet seen {news or 'it'}.")
    if stalled and stalled.status == "True":
        return RolloutState("Stalled", stalled.reason, stalled.message)
    if ready.status == "True":
        return RolloutState("RolledOut", ready.reason, ready.message)
    waits = ready.reason in ("Paused", "Suspended")
    return RolloutState("Paused" if waits else "Progressing", ready.reason, ready.message)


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
    """Finds an edit of the base or pool, which does not raise the adapter's generation."""
    ready = adapter.status.condition(READY)
    is_ready = ready is not None and ready.status == "True"
    reason = ready.reason if ready else None
    # Only the operator sees the other pools that use the same store.
    if (adapter.spec.suspend and not is_ready) or reason == STORE_TAKEN:
        return None

    def explains_status(backend: Backend) -> bool:
        seen = AdapterObservation(adapter, base, PoolView(pool), defaults=Defaults(backend))
        resolution = resolve(seen, datetime.now(UTC))
        # Every stall before an inspection has the same attempt, so only the reason tells.
        obstacle = None if resolution.jobs else resolution.pending
        has_reason = obstacle is None or obstacle.reason == reason
        return has_reason and resolution.status.attempt == adapter.status.attempt

    # If the default is unknown, any backend counts, because a wrong guess would wait for ever.
    if any(map(explains_status, [defaults.backend] if defaults else get_args(Backend))):
        return None
    return f"the change to the BaseModel {base.name} or its pool"
