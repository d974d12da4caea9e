"""What a fleet costs the API server, counted in calls for each adapter."""

import asyncio
from collections import Counter

import pytest

from tests.simulation.outcome import settle
from tests.simulation.stand_ins.kube import SimulatedKube
from tests.simulation.world import simulate
from triton_lora.controller.reconcilers.adapter import AdapterReconciler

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
    # Each has three objects. Only a reconcile that comes before their listing reads them, and how
    # many do is a race between the watches. Without the listings it would be three for each.
    assert sum(count for path, count in reads.items() if "adapter-" in path) < 2 * len(NAMES)


def test_a_new_operator_takes_a_jobs_result_before_its_watch_has_told_of_it(monkeypatch):
    watch = SimulatedKube._watch

    async def late_for_jobs(self, plural, *rest):
        await asyncio.sleep(60 if plural == "jobs" else 0)
        await watch(self, plural, *rest)

    async def story(world):
        await settle(world)
        world.apply("support")
        await world.until(lambda: world.jobs.running)
        monkeypatch.setattr(SimulatedKube, "_watch", late_for_jobs)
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
