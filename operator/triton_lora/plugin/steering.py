"""Promote, abort and retry, bound to the revision that the user sees. And suspend."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.commands import Command, annotation_of
from triton_lora.api.conditions import STALLED
from triton_lora.decide.revision.commands import apply_commands
from triton_lora.errors import Refusal
from triton_lora.kube.client import Conflict
from triton_lora.plugin.cluster import Cluster, parsed
from triton_lora.plugin.gitops import Owner, applied_fields, gitops_owner
from triton_lora.plugin.standing import standing_of, unseen_change
from triton_lora.plugin.watching import until

_TRIES = 10


@dataclass(frozen=True)
class Order:
    command: Command
    guard: str | None = None
    """The revision that it is meant for, or the start of its id."""
    full: bool = False


@dataclass(frozen=True)
class Receipt:
    revision: str | None
    is_acknowledged: bool


def revision_at_stake(adapter: LoraAdapter) -> str | None:
    """None where the source was refused, or has yet to be inspected."""
    status = adapter.status
    return status.candidate.id if status.candidate else status.target


def annotation_for(adapter: LoraAdapter, order: Order) -> str:
    """Raises where the operator would ignore it, or where it would do nothing."""
    revision = revision_at_stake(adapter)
    # No revision's id looks like this.
    nonce = f"n{secrets.token_hex(4)}"
    value = "/".join(filter(None, (revision, "full" if order.full else None, nonce)))
    if objection := _objection(adapter, order, value):
        standing = standing_of(adapter)
        raise Refusal(
            "CommandRefused",
            f"Cannot {order.command} {adapter.name}: {objection} "
            f"It is {standing.reason}: {standing.message}",
        )
    return value


def _objection(adapter: LoraAdapter, order: Order, value: str) -> str | None:
    revision, status = revision_at_stake(adapter), adapter.status
    if adapter.metadata.deletion_timestamp:
        return "it is being deleted."
    if order.guard is not None and not (order.guard and (revision or "").startswith(order.guard)):
        return f"its revision is {revision or 'not known'}, and not {order.guard!r}."
    if order.command == "retry":
        if adapter.spec.suspend:
            return "it is suspended, so resume it first."
        builds = (build for each in status.history[:1] for build in each.builds)
        failures = (
            status.failure,
            status.faults,
            status.source_failure,
            *(e.failure for e in builds),
        )
        if not any(failures):
            has_stalled = status.condition(STALLED) is not None
            return "another try would change nothing." if has_stalled else "nothing has failed."
    if order.command == "abort" and not status.under_way and status.history and not status.failure:
        return "no revision is on its way. To go back, use undo."
    metadata = adapter.metadata.replace(annotations={annotation_of(order.command): value})
    ignored = apply_commands(adapter.replace(metadata=metadata)).ignored
    return ignored[0].partition(": ")[2] if ignored else None


async def give(cluster: Cluster, name: str, order: Order, seconds: float | None) -> Receipt:
    adapter = await _caught_up(cluster, await cluster.get(LoraAdapter, name), seconds)
    revision, key = revision_at_stake(adapter), annotation_of(order.command)
    place = _place_in_rollout(adapter, order)
    for _ in range(_TRIES):
        value = annotation_for(adapter, order)
        with suppress(Conflict):
            adapter = await cluster.patch(adapter, {"metadata": {"annotations": {key: value}}})
            return await _receipt(cluster, adapter, order.command, revision, seconds)
        adapter = await _caught_up(cluster, await cluster.get(LoraAdapter, name), seconds)
        if _place_in_rollout(adapter, order) != place:
            break
    raise Refusal("Conflict", f"{name} has moved on in the meantime: look at it, and try again.")


def _place_in_rollout(adapter: LoraAdapter, order: Order) -> tuple[str | None, int | None]:
    """Two people who promote at once must not pass two pauses."""
    progress, is_step = adapter.status.progress, order.command == "promote" and not order.full
    return revision_at_stake(adapter), progress.passed if progress and is_step else None


async def _caught_up(cluster: Cluster, adapter: LoraAdapter, seconds: float | None) -> LoraAdapter:
    if not (news := unseen_change(adapter)):
        return adapter
    try:
        async with asyncio.timeout(seconds):
            return await until(cluster, adapter.name, lambda each: not unseen_change(each))
    except TimeoutError as error:
        raise Refusal(
            "StatusBehind",
            f"The operator has not yet seen {news}, so nothing was changed. "
            "`doctor` shows whether it runs.",
        ) from error


async def _receipt(
    cluster: Cluster,
    asked: LoraAdapter,
    command: Command,
    revision: str | None,
    seconds: float | None,
) -> Receipt:
    key = annotation_of(command)

    def is_dealt_with(adapter: LoraAdapter) -> bool:
        # Someone may have put a later value in the place of ours.
        latest = adapter.metadata.annotations.get(key)
        return bool(getattr(adapter.status.acknowledged, command) == latest)

    try:
        async with asyncio.timeout(seconds):
            adapter = await until(cluster, asked.name, is_dealt_with)
    except TimeoutError:
        return Receipt(revision, is_acknowledged=False)
    if not _took_effect(asked, adapter, command, revision):
        standing = standing_of(adapter)
        raise Refusal(
            "CommandIgnored",
            f"The request to {command} came too late. "
            f"{adapter.name} is {standing.reason}: {standing.message}",
        )
    return Receipt(revision, is_acknowledged=True)


def _took_effect(
    before: LoraAdapter, after: LoraAdapter, command: Command, revision: str | None
) -> bool:
    status = after.status
    if command == "retry":
        return status.acknowledged.edits > before.status.acknowledged.edits
    if command == "abort":
        return status.serving != revision and not (status.under_way and status.target == revision)
    return status.serving == revision or bool(status.under_way and status.target == revision)


async def set_suspended(cluster: Cluster, name: str, suspended: bool) -> tuple[bool, Owner | None]:
    """Whether that changed anything, and who would change it back."""
    for _ in range(_TRIES):
        found = await cluster.get_json(LoraAdapter, name)
        adapter = parsed(LoraAdapter, found)
        if bool(adapter.spec.suspend) == suspended:
            return False, None
        with suppress(Conflict):
            await cluster.patch(adapter, {"spec": {"suspend": suspended or None}})
            return True, gitops_owner(found) if "suspend" in applied_fields(found) else None
    raise Refusal("Conflict", f"{name} keeps changing: try again.")
