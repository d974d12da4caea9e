"""What a candidate waits for before any replica loads it. Each gate opens again by itself."""

from collections.abc import Sequence

from triton_lora.api.adapter import AdapterStatus, Revision
from triton_lora.backends.registry import rules_of
from triton_lora.decide.capacity.reservations import figures, room_for, shortage
from triton_lora.decide.observation import Reservations
from triton_lora.decide.pods import AdapterPod, with_role
from triton_lora.decide.rollout.policy import Policy
from triton_lora.decide.state import State


def closed_gate(
    pods: Sequence[AdapterPod], status: AdapterStatus, policy: Policy, others: Reservations
) -> State | None:
    candidate, active = status.under_way, with_role(pods, "active")
    if candidate is None:
        return None
    guarded = not (policy.allow_interface_change or status.is_going_back)
    if guarded and status.current and (change := interface_change(status.current, candidate)):
        message = (
            f"Revision {candidate.id} would break clients: {change}. If they are ready for that, "
            "set rollout.allowInterfaceChange."
        )
        return State("stalled", "InterfaceChanged", message)
    # A pod that another adapter's drain has made unready must have room too.
    away = [e for e in pods if e.role in ("standby", "silent") and e.models.alias]
    if lack := shortage(active + away, candidate):
        return lack
    if not any(room_for(pod, candidate) == "instead" for pod in active):
        return None
    if others.unreadies and status.placement is None and not status.drains:
        message = (
            "Waiting for another adapter's rollout, since only one pod turns unready at a time."
        )
        return State("progressing", "WaitingForRoom", message)
    if len(active) == 1 and not policy.allow_downtime:
        message = (
            f"The only replica has no room for two copies. {figures(active[0], candidate)} Add a "
            "replica, or set rollout.allowDowntime to unload the old revision first."
        )
        return State("stalled", "DowntimeNeeded", message)
    return None


def interface_change(old: Revision, new: Revision) -> str | None:
    before, after = (next((b.tensors for b in e.builds if b.tensors), None) for e in (old, new))
    changes = []
    if before and after:
        changes += [f"it drops {each}" for each in before if each not in after]
        added = [each for each in after if each not in before]
        # A further output breaks no client, but a further input does.
        if changes or any(each.startswith("input ") for each in added):
            changes += [f"it adds {each}" for each in added]
    was, now = (next((b.labels for b in e.builds if b.labels), None) for e in (old, new))
    if was and now and was != now:
        changes.append(f"its labels are {now} in place of {was}")
    largest = new.recipe.engine.max_batch_size
    if (
        not rules_of(new.recipe.engine.backend).generates_text
        and largest < old.recipe.engine.max_batch_size
    ):
        changes.append(f"it takes batches of at most {largest}")
    return "; ".join(changes) or None
