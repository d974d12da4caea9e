"""What a fleet costs the API server, counted in calls for each adapter."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from tests.simulation.invariants import ready_condition
from tests.simulation.outcome import settle
from tests.simulation.stand_ins.api_server import ApiServer
from tests.simulation.stand_ins.kube import SimulatedKube
from tests.simulation.stories import serve
from tests.simulation.world import simulate
from tests.soak import SOAK
from triton_lora.controller.reconcilers import adapter as adapter_reconciler
from triton_lora.controller.reconcilers import pool as pool_reconciler
from triton_lora.controller.reconcilers.adapter import AdapterReconciler
from triton_lora.controller.runtime.list_watch import ListWatch
from triton_lora.decide.adapter import decide_adapter
from triton_lora.decide.rollout import plan
from triton_lora.identity.labels import JOB_LABEL
from triton_lora.kube.client import JOBS, ApiError

NAMES = [f"adapter-{number}" for number in range(40)]


@pytest.fixture
def calls(monkeypatch):
    """By method and path."""
    counted, call = Counter(), SimulatedKube.call

    def counting(self, method, path, *rest, **options):
        counted[method, path] += 1
        return call(self, method, path, *rest, **options)

    monkeypatch.setattr(SimulatedKube, "call", counting)
    return counted


@pytest.fixture
def reconciles(monkeypatch):
    counted, reconcile = Counter(), AdapterReconciler.__call__

    def counting(self, key):
        counted[key.name] += 1
        return reconcile(self, key)

    monkeypatch.setattr(AdapterReconciler, "__call__", counting)
    return counted


def test_a_cold_start_goes_by_the_listings_and_reports_no_switch(calls, reconciles):
    async def story(world):
        for name in NAMES:
            world.apply(name, replicas=2)
        await settle(world)
        for job in world.api.list("jobs"):
            world.api.delete("jobs", job["metadata"]["name"])
        await asyncio.sleep(5)
        world.crash_operator()
        for pod in world.pods:
            world.crash_triton(pod)
        calls.clear()
        began = len(world.network.trace)
        await asyncio.sleep(30)
        await settle(world)
        return "\n".join(world.network.trace[began:])

    trace = simulate(story)
    assert trace.count("event Switched") == 2 * len(NAMES)
    assert "event Switching" not in trace
    assert reconciles.keys() == set(NAMES)
    reads = Counter({path: count for (method, path), count in calls.items() if method == "GET"})
    assert sum(count for path, count in reads.items() if path.endswith("/jobs")) < len(NAMES) / 4
    # Each has three objects, and the listings have them all.
    assert sum(count for path, count in reads.items() if "adapter-" in path) < len(NAMES) / 4


def test_a_pod_that_restarts_costs_no_reconcile_of_the_adapters_placed_elsewhere(reconciles):
    async def story(world):
        for name in NAMES[:8]:
            world.apply(name, replicas=1)
        await settle(world)
        pod = world.pods[0]
        elsewhere = {e for e in NAMES[:8] if pod.name not in world.status(e)["placement"]}
        reconciles.clear()
        world.crash_triton(pod)
        await settle(world)
        return elsewhere

    elsewhere = simulate(story, sidecars=True)
    assert elsewhere
    assert reconciles.keys() == set(NAMES[:8]) - elsewhere


@pytest.mark.parametrize("sidecars", [False, True])
def test_the_short_cuts_for_settled_adapters_change_no_decision(sidecars, monkeypatch):
    taken = Counter()

    def checked(seen, now):
        decision = decide_adapter(seen, now)
        if decision.own_pods is not None:
            taken["few pods"] += 1
            with monkeypatch.context() as patch:
                patch.setattr(plan, "_pods_if_staying", lambda *_: None)
                assert decide_adapter(seen, now) == replace(decision, own_pods=None)
        if decision.status != seen.adapter.status and decision.is_final_for(seen.adapter.status):
            taken["final"] += 1
            written = replace(seen, adapter=seen.adapter.replace(status=decision.status))
            assert seen.results or decide_adapter(written, now) == decision
        return decision

    async def story(world):
        for name, replicas in zip(NAMES, (1, 2, None), strict=False):
            world.apply(name, replicas=replicas)
        await settle(world)
        for change in (world.crash_triton, world.evacuate, world.replace_pod):
            change(world.pods[0])
            world.crash_operator()
            await settle(world)

    monkeypatch.setattr(adapter_reconciler, "decide_adapter", checked)
    simulate(story, pods=4, room=3, sidecars=sidecars)
    assert taken.keys() == {"few pods", "final"}


def test_a_status_field_that_an_older_crd_drops_causes_no_endless_writes(reconciles, monkeypatch):
    replace_part = ApiServer.replace

    def pruning(api, plural, name, part, value, guard=None):
        kept = {key: each for key, each in value.items() if key != "service"}
        return replace_part(api, plural, name, part, kept, guard)

    async def story(world):
        await serve(world)
        await asyncio.sleep(20)
        reconciles.clear()
        await asyncio.sleep(5)

    monkeypatch.setattr(ApiServer, "replace", pruning)
    simulate(story)
    assert not reconciles


def test_a_new_operator_takes_a_jobs_result_before_its_watch_has_told_of_it(monkeypatch):
    run = ListWatch.run

    async def late_for_jobs(self):
        await asyncio.sleep(60 if self._selection.kind == JOBS else 0)
        await run(self)

    async def story(world):
        await settle(world)
        world.apply("support")
        await world.until(lambda: world.jobs.running)
        monkeypatch.setattr(ListWatch, "run", late_for_jobs)
        for _ in range(3000):
            world.operator.kill()
            await asyncio.sleep(0.01)
        assert not world.jobs.running
        await asyncio.sleep(90)
        await settle(world)
        return world

    world = simulate(story)
    assert not [line for line in world.network.trace if "operator > api: DELETE jobs" in line]


def test_an_adapter_with_nothing_to_unload_gets_no_reconcile_until_its_resync(reconciles):
    async def story(world):
        world.apply("support")
        await world.until(lambda: world.status("support").get("pods") == "3/3")
        await asyncio.sleep(4)
        reconciles.clear()
        await asyncio.sleep(400)
        resting = reconciles["support"]
        await asyncio.sleep(400)
        return resting, reconciles["support"]

    assert simulate(story) == (0, 1)


def test_the_operator_gets_no_event_of_a_pod_that_is_not_its_business():
    async def story(world):
        await serve(world)
        world.api.create("pods", {"metadata": {"name": "shop", "labels": {"app": "shop"}}})
        for number in range(20):
            world.api.replace("pods", "shop", "status", {"message": str(number)})
        await asyncio.sleep(5)
        return {name for plural, name in world.api.delivered if plural == "pods"}

    names = simulate(story)
    assert "shop" not in names
    assert "triton-0" in names
    assert any("-build-" in name for name in names)


@pytest.mark.parametrize("change", ["selector", "typo", "invalid selector", "label"])
def test_a_pools_pod_is_watched_for_as_long_as_the_pool_holds_it(change, monkeypatch):
    # Or the resync would make up for a missing watch.
    monkeypatch.setattr(pool_reconciler, "jittered", lambda _: 3600)

    def select(world, labels):
        spec = world.api.get("tritonpools", "triton")["spec"]
        selector = {"selector": {"matchLabels": labels}}
        world.api.replace("tritonpools", "triton", "spec", spec | selector)

    def label(world, **labels):
        world.api.patch("pods", "triton-0", {"metadata": {"labels": labels}})

    async def events_of_a_change(world):
        await asyncio.sleep(5)
        world.api.delivered.clear()
        label(world, touched=str(world.api.version))
        await asyncio.sleep(1)
        return world.api.delivered["pods", "triton-0"]

    async def story(world):
        await serve(world)
        world.invariants.excuse("triton-0")
        if change == "selector":
            label(world, tier="gpu")
            select(world, {"tier": "gpu"})
            await asyncio.sleep(5)
        if change in ("selector", "label"):
            label(world, app="other")
        else:
            select(world, {"app": "tirton"} if change == "typo" else {"no key": "triton"})
        assert await events_of_a_change(world) == 1
        world.api.delete("tritonpools", "triton")
        assert await events_of_a_change(world) == 0

    simulate(story, pods=1)


async def fill_and_queue(world, serving, **spec):
    """Fills the pods, and lets all other adapters wait. Returns those, the oldest first."""
    for name in NAMES[:serving]:
        await serve(world, name, **spec)
    waiting = NAMES[: serving - 1 : -1]
    for name in waiting:
        world.apply(name, **spec)
        await world.until(lambda name=name: reason_of(world, name) == "NoRoom")
    await asyncio.sleep(30)
    return waiting


def reason_of(world, name):
    return (ready_condition(world.api.get("loraadapters", name)) or {}).get("reason")


def listings(calls, plural):
    return sum(
        n for (method, path), n in calls.items() if method == "GET" and path.endswith(plural)
    )


@pytest.mark.parametrize(("replicas", "serving"), [(None, 2), (1, 6), (2, 3)])
@pytest.mark.parametrize("deleted", [1, 2])
def test_freed_memory_wakes_only_the_oldest_adapters_that_it_has_room_for(
    reconciles, replicas, serving, deleted
):
    async def story(world):
        waiting = await fill_and_queue(world, serving, replicas=replicas)
        reconciles.clear()
        for name in NAMES[:deleted]:
            world.delete(name)
        await asyncio.sleep(60)
        woken = [name for name in waiting if reconciles[name]]
        assert woken == waiting[:deleted]
        assert {reason_of(world, name) for name in woken} == {"Serving"}

    simulate(story, room=2)


def test_room_on_one_pod_wakes_no_adapter_that_needs_it_on_all(reconciles):
    async def story(world):
        for number in range(3):
            await serve(world, f"placed-{number}", replicas=1)
        waiting = await fill_and_queue(world, 1)
        reconciles.clear()
        for number in range(3):
            assert not any(reconciles[name] for name in waiting)
            world.delete(f"placed-{number}")
            await asyncio.sleep(20)
        assert [name for name in waiting if reconciles[name]] == waiting[:1]
        assert reason_of(world, waiting[0]) == "Serving"

    simulate(story, room=2)


def test_an_adapter_whose_reconcile_fails_does_not_hold_up_the_next(monkeypatch):
    async def story(world):
        first, second, *_ = await fill_and_queue(world, 1)
        reconcile = AdapterReconciler.__call__

        async def failing(self, key):
            if key.name == first:
                raise ApiError(500, "a webhook is down")
            return await reconcile(self, key)

        monkeypatch.setattr(AdapterReconciler, "__call__", failing)
        world.delete(NAMES[0])
        await world.until(lambda: reason_of(world, second) == "Serving", 30)

    simulate(story, room=1)


def test_a_waiting_adapter_lists_its_jobs_and_their_pods_only_when_they_change(calls, reconciles):
    async def story(world):
        await serve(world, "first")
        world.apply("waiting", source=2)
        await asyncio.sleep(60)
        assert reason_of(world, "waiting") == "NoRoom"
        calls.clear()
        reconciles.clear()
        for number in range(5):
            world.api.patch("loraadapters", "waiting", {"metadata": {"labels": {"n": str(number)}}})
            await asyncio.sleep(1)
        assert (reconciles["waiting"], listings(calls, "/jobs")) == (5, 0)
        # The pool lists its own pods every 30 s.
        assert listings(calls, "/pods") <= 1
        for pod in world.api.list("pods", JOB_LABEL):
            world.api.delete("pods", pod["metadata"]["name"])
        await asyncio.sleep(1)
        assert listings(calls, "/jobs")

    simulate(story, room=1)


@pytest.mark.parametrize(
    ("room", "replicas"), [(7, None), (3, 1), *([(6, None), (5, 2)] if SOAK > 1 else [])]
)
def test_updates_that_compete_for_memory_all_end_without_a_resync(room, replicas):
    names = NAMES[:6]

    async def story(world):
        for name in names:
            await serve(world, name, replicas=replicas)
        for name in names:
            world.apply(name, source=2)
        await world.until(lambda: all(reason_of(world, e) == "Serving" for e in names), 450)

    simulate(story, room=room)
