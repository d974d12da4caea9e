"""Budgets count what a build measured, and a load that finds no memory waits for some."""

import pytest

from triton_lora.api.adapter import DeviceMemory
from triton_lora.api.conditions import Failure
from triton_lora.decide.observation import ActionResult

FULL = Failure(reason="GpuOutOfMemory", message="It does not fit.")
NEIGHBOURS = frozenset({"other", "other--0123456789ab"})


@pytest.mark.parametrize(("instances", "expected"), [(1, 1100), (3, 3100)])
def test_the_budget_counts_what_the_build_measured(world, instances, expected):
    world.apply("v1")
    world.edit_base(serving={"instances": instances})
    for pod in "ab":
        world.change(pod, budget=1000)
    while world.wanted_jobs != ["build"]:
        world.finish_jobs()
    world.device_memory = DeviceMemory(activations=600, buffers=400)

    assert world.finish_jobs().reason == "NoRoom"
    assert list(world.status.memory.values()) == [expected]


def run_out(world, pod="a"):
    (step,) = [each for each in world.decision.actions if each.pod == pod]
    incarnation = world.replicas[pod].incarnation
    world.results.append(ActionResult(step, incarnation, FULL, "memory"))
    return world.decide()


@pytest.fixture
def full(world):
    world.serve("v1")
    world.change("a", serves=NEIGHBOURS)
    world.build("v2")
    assert (run_out(world).reason, world.steps) == ("GpuOutOfMemory", [])
    return world


def test_the_load_is_tried_again_when_a_model_leaves_however_late(full):
    for minutes in (5, 10, 20):
        full.wait(minutes * 60 - 1)
        assert full.steps == []
        full.wait(1)
        run_out(full)
    assert (full.wait(86400).reason, full.steps) == ("GpuOutOfMemory", [])
    assert full.serving == {"a": "v1", "b": "v1"}
    assert full.decision.reservations.waiting

    full.change("a", serves=frozenset())
    full.decide()
    full.finish()
    assert full.serving == {"a": "v2", "b": "v2"}


def test_a_timed_try_that_succeeds_ends_the_rollout(full):
    full.wait(300)
    full.finish()
    assert (full.serving, full.status.faults) == ({"a": "v2", "b": "v2"}, [])


def test_a_helper_model_or_a_lost_connection_frees_nothing(full):
    for change in ({"serves": NEIGHBOURS | {"triton-lora-trial-other"}}, {"serves": NEIGHBOURS}):
        full.change("a", **change)
        full.decide()
    full.change("a", serves=frozenset(), problem=FULL)
    full.decide()
    full.change("a", serves=NEIGHBOURS, problem=None)
    assert (full.decide().reason, full.steps) == ("GpuOutOfMemory", [])


def test_spare_revisions_are_given_up_for_it(world):
    world.serve("v1")
    world.serve("v2")
    world.wait(10)
    world.build("v3")
    assert ("Unload", "a") not in world.steps
    run_out(world)
    assert ("Unload", "a") in world.steps
    assert world.decision.reservations.by_pod["a"].short
