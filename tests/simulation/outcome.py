"""What must hold in the end: the same serves as after a fresh apply, and the operator rests."""

import asyncio
from dataclasses import asdict, replace
from functools import cache
from typing import NamedTuple

from tests.simulation.invariants import Violation, is_ready, ready_condition, stored_names
from tests.simulation.stand_ins.clock import seconds
from tests.simulation.stand_ins.store import PREFIX
from tests.simulation.world import simulate
from triton_lora.controller.runtime.queue import RESYNC_SECONDS
from triton_lora.identity import layout
from triton_lora.identity.names import READINESS_MODEL, ROUTER, adapter_of

_HEALING_SECONDS = 300
_LONGEST_RESYNC_SECONDS = 1.2 * RESYNC_SECONDS
# Longer than the queue's longest back-off.
_REST_SECONDS = 35
# These stand until someone retries, by design.
_REJECTIONS = ("Aborted", "CanaryRestarted")
# So does a step that has used up its tries on a replica that kept failing.
_SPENT = ("LoadFailed", "ProbeFailed", "FlipFailed", "ReplicaUnreachable")


class Serving(NamedTuple):
    revision: str | None = None
    answers: tuple = ()
    """One for each pod that gets its requests."""


def endure(story, **setup):
    """Runs the story, lets the faults end, and checks the outcome. Returns the world."""

    async def whole(world):
        await story(world)
        await settle(world)
        return world, {name: _serving(world, name) for name in world.desired}

    world, servings = simulate(whole, **setup)
    for name, serving in servings.items():
        allowed = [_fresh(*each, len(world.live_pods)) for each in _acceptable(world, name)]
        if serving not in allowed:
            print("\n".join(world.network.trace))
            raise Violation("outcome", f"{name} ends as {serving}, a fresh apply as {allowed}")
    return world


async def settle(world):
    await asyncio.sleep(world.network.calm_at - seconds())
    began, patience = seconds(), _HEALING_SECONDS
    # These can lose a wake-up, which only the next resync makes up for.
    if world.network.has_had("api stale", "api down", "events dropped"):
        patience += _LONGEST_RESYNC_SECONDS
    # An adapter that has missed an edit of its base looks finished until then.
    earliest = began + (_LONGEST_RESYNC_SECONDS if world.network.has_had("api stale") else 0)
    was_sick = world.network.has_had("triton flaky", "loads stuck")
    while True:
        await asyncio.sleep(1)
        for name, desired in world.desired.items():
            reason = world.status(name).get("failure", {}).get("reason")
            if reason in _REJECTIONS or (reason in _SPENT and was_sick and desired.is_valid):
                world.command(name, "retry")
        if seconds() - max(began, world.network.last_effect_at) < _REST_SECONDS:
            cause = f"the operator does not rest: {world.network.effects[-1:]}"
        elif (cause := next(_unfinished(world), None)) is None and seconds() >= earliest:
            return
        if seconds() - began > patience:
            raise Violation("outcome", cause)


def _acceptable(world, name):
    desired = world.desired[name]
    if desired.is_valid:
        return [(world.base, desired)]
    # A valid spec that was replaced before it was Ready may never have been built.
    earlier = (each or (world.base, None) for each in world.fallbacks[name])
    return [
        (base, each and replace(each, replicas=desired.replicas))
        for base, each in earlier
        if each is None or each.is_valid
    ]


@cache
def _fresh(base, desired, pods):
    async def story(world):
        world.apply_base(**asdict(base))
        world.apply("fresh", **asdict(desired))
        await world.until(lambda: is_ready(world.api.get("loraadapters", "fresh")))
        await world.until(lambda: all(each.is_ready for each in world.pods))
        return _serving(world, "fresh")

    return simulate(story, pods=pods, is_llm=base.is_llm) if desired else Serving()


def _serving(world, name):
    pods = world.invariants.called(world.api.get("loraadapters", name))
    answers = tuple(world.invariants.answer(each, name) for each in pods)
    return Serving(world.status(name).get("serving"), answers if any(answers) else ())


def _unfinished(world):
    for name in world.names - world.desired.keys():
        if world.api.get("loraadapters", name):
            yield f"{name} is never deleted"
    for name, desired in world.desired.items():
        adapter = world.api.get("loraadapters", name)
        types = [each["type"] for each in world.status(name).get("conditions", ())]
        if not (is_ready(adapter) if desired.is_valid else "Stalled" in types):
            yield f"{name} stays at {ready_condition(adapter)}"
    if world.jobs.running or len(world.pods) != len(world.live_pods):
        yield "a pod does not end"
    yield from _on_replicas(world)
    yield from _in_store(world)


def _on_replicas(world):
    for pod in world.pods:
        if not pod.is_ready:
            yield f"{pod.name} stays unready"
            continue
        needed = {READINESS_MODEL, ROUTER}
        for name in world.desired:
            status = world.status(name)
            if pod in world.invariants.called(world.api.get("loraadapters", name)):
                needed |= {name, *stored_names(status.get("history", ())[:1])}
        if spare := (pod.triton.models.keys() | pod.folders.keys()) - needed:
            yield f"{pod.name} keeps {sorted(spare)}"


def _in_store(world):
    keys = {each.removeprefix(PREFIX) for each in world.bucket.data}
    statuses = [world.status(name) for name in world.desired]
    history = [revision for each in statuses for revision in each.get("history", ())]
    revisions = history + [each["candidate"] for each in statuses if "candidate" in each]
    for revision in history:
        for kind, part in (("bases", "base"), ("adapters", "adapter")):
            if layout.manifest_key(kind, revision["recipe"][part]) not in keys:
                yield f"the store has lost the {part} of revision {revision['id']}"
    folders = {key.partition("/")[0] for key in keys}
    digests = {each["recipe"]["adapter"].removeprefix("sha256:") for each in revisions}
    sources = {key.split("/")[2] for key in keys if key.startswith(f"{layout.PRIVATE}/adapters/")}
    models = {each for each in folders if adapter_of(each) != each}
    if garbage := (models - stored_names(revisions)) | (sources - digests):
        yield f"the store keeps {sorted(garbage)}"
