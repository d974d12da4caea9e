"""Promotes, aborts, retries and suspends. A request names the revision that the user has seen."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.commands import Command, annotation_of
from triton_lora.api.conditions import STALLED
from triton_lora.api.rollout import Progress
from triton_lora.decide.revision.commands import VALUE_KEPT, objection_to
from triton_lora.errors import Refusal
from triton_lora.kube.client import Conflict
from triton_lora.plugin.cluster import Cluster, parsed
from triton_lora.plugin.gitops import applied_fields, gitops_owner
from triton_lora.plugin.rollout_state import rollout_state, unseen_change
from triton_lora.plugin.watching import until

_TRIES = 10


@dataclass(frozen=True)
class Request:
    command: Command
    guard: str | None = None
    """The revision that it is meant for, or the start of its id."""
    full: bool = False


@dataclass(frozen=True)
class Outcome:
    revision: str | None
    is_acknowledged: bool
    progress: Progress | None
    """How far the rollout had come when the request was made."""


def affected_revision(adapter: LoraAdapter) -> str | None:
    """Returns the revision that a request is about. A source that is not inspected has none."""
    status = adapter.status
    return status.candidate.id if status.candidate else status.target


def annotation_for(adapter: LoraAdapter, request: Request) -> str:
    """Returns the annotation's value. Refuses a request that would be ignored or do nothing."""
    revision = affected_revision(adapter)
    # The n keeps it from being read as a revision's id.
    nonce = f"n{secrets.token_hex(4)}"
    value = "/".join(filter(None, (revision, "full" if request.full else None, nonce)))
    if objection := _objection(adapter, request, value):
        rollout = rollout_state(adapter)
        raise Refusal(
            "CommandRefused",
            f"Cannot {request.command} {adapter.name}: {objection} "
            f"It is {rollout.reason}: {rollout.message}",
        )
    return value


def _objection(adapter: LoraAdapter, request: Request, value: str) -> str | None:
    revision, status = affected_revision(adapter), adapter.status
    if adapter.metadata.deletion_timestamp:
        return "it is being deleted."
    if request.guard is not None and not (
        request.guard and (revision or "").startswith(request.guard)
    ):
        return f"its revision is {revision or 'not known'}, and not {request.guard!r}."
    if request.command == "retry":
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
    if (
        request.command == "abort"
        and not status.under_way
        and status.history
        and not status.failure
    ):
        return "no revision is on its way. To go back, use undo."
    objection = objection_to(adapter, request.command, value)
    return objection and f"{objection}."


async def give(cluster: Cluster, name: str, request: Request, seconds: float | None) -> Outcome:
    adapter = await _caught_up(cluster, await cluster.get(LoraAdapter, name), seconds)
    revision, key = affected_revision(adapter), annotation_of(request.command)
    place = _place_in_rollout(adapter, request)
    for _ in range(_TRIES):
        value = annotation_for(adapter, request)
        with suppress(Conflict):
            adapter = await cluster.patch(adapter, {"metadata": {"annotations": {key: value}}})
            return await _outcome(cluster, adapter, request.command, revision, seconds)
        adapter = await _caught_up(cluster, await cluster.get(LoraAdapter, name), seconds)
        if _place_in_rollout(adapter, request) != place:
            break
    raise Refusal(
        "Conflict", f"{name} has changed in the meantime: check its status, and try again."
    )


def _place_in_rollout(adapter: LoraAdapter, request: Request) -> tuple[str | None, int | None]:
    """Returns the revision and the step, so that two promotions at once cannot pass two pauses."""
    progress, is_step = adapter.status.progress, request.command == "promote" and not request.full
    return affected_revision(adapter), progress.passed if progress and is_step else None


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


async def _outcome(
    cluster: Cluster,
    asked: LoraAdapter,
    command: Command,
    revision: str | None,
    seconds: float | None,
) -> Outcome:
    key = annotation_of(command)

    def is_dealt_with(adapter: LoraAdapter) -> bool:
        # Someone may have put a later value in the place of ours.
        latest = adapter.metadata.annotations.get(key, "")[:VALUE_KEPT]
        return bool(getattr(adapter.status.acknowledged, command) == latest)

    try:
        async with asyncio.timeout(seconds):
            adapter = await until(cluster, asked.name, is_dealt_with)
    except TimeoutError:
        return Outcome(revision, False, asked.status.progress)
    if not _took_effect(asked, adapter, command, revision):
        rollout = rollout_state(adapter)
        raise Refusal(
            "CommandIgnored",
            f"The request to {command} came too late. "
            f"{adapter.name} is {rollout.reason}: {rollout.message}",
        )
    return Outcome(revision, True, asked.status.progress)


def _took_effect(
    before: LoraAdapter, after: LoraAdapter, command: Command, revision: str | None
) -> bool:
    status = after.status
    if command == "retry":
        return status.acknowledged.edits > before.status.acknowledged.edits
    if command == "abort":
        return status.serving != revision and not (status.under_way and status.target == revision)
    return status.serving == revision or bool(status.under_way and status.target == revision)


async def set_suspended(cluster: Cluster, name: str, suspended: bool) -> tuple[bool, str | None]:
    """Returns whether that changed anything, and the GitOps tool that would change it back."""
    for _ in range(_TRIES):
        found = await cluster.get_json(LoraAdapter, name)
        adapter = parsed(LoraAdapter, found)
        if bool(adapter.spec.suspend) == suspended:
            return False, None
        with suppress(Conflict):
            await cluster.patch(adapter, {"spec": {"suspend": suspended or None}})
            return True, gitops_owner(found) if "suspend" in applied_fields(found) else None
    raise Refusal("Conflict", f"{name} keeps changing: try again.")
