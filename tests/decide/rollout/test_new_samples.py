"""A revision that differs only in its samples is checked on the model that already serves."""

import pytest

from tests.decide.world import BROKEN
from triton_lora.decide.observation import ActionResult

SAMPLES = {"uri": "s3://adapters/samples.json"}


@pytest.fixture
def model(world):
    model = world.serve("v1")
    world.build("v1", samples=SAMPLES)
    return model


@pytest.mark.parametrize("is_alias_of_0_2", [False, True])
def test_it_is_verified_and_switched_to_but_loads_nothing_more(world, model, is_alias_of_0_2):
    for pod in "ab" if is_alias_of_0_2 else "":
        world.hold(pod, alias_revision=None)
    assert (world.decide().reason, world.steps) == ("Verifying", [("Stage", "a"), ("Stage", "b")])
    assert world.status.memory == {model: 150}
    assert world.finish() == model
    assert world.status.current.samples
    for models in world.loaded_models.values():
        assert (models.loaded, models.alias_revision) == ({model}, world.status.serving)


def test_samples_that_differ_stall_it_and_are_not_held_against_what_serves(world):
    world.serve("v1", replicas=1)
    before, (pod,) = world.status.serving, world.status.placement
    world.build("v1", samples=SAMPLES, replicas=1)
    assert world.fail_step(pod, "artifact").reason == BROKEN.reason
    assert (world.steps, world.status.placement, world.routes) == ([], [pod], [pod])
    assert (world.status.serving, world.loaded_models[pod].alias_revision) == (before, before)


def test_after_samples_have_failed_the_model_is_loaded_again_for_what_serves(world, model):
    world.fail_step("a", "artifact")
    world.hold("a", alias=None, loaded=frozenset(), verified=frozenset())
    world.decide()
    assert world.work().reason == BROKEN.reason
    assert world.loaded_models["a"].alias_revision == world.status.serving


def test_samples_that_fail_after_the_next_edit_do_not_keep_its_canary_from_going_back(world, model):
    late = [each for each in world.decision.actions if each.pod == "a"]
    world.build("v2", rollout={"steps": [{"replicas": 1}, {"pause": {}}]})
    world.results = [ActionResult(each, "a/0", BROKEN, "artifact") for each in late]
    world.decide()
    assert (world.work().reason, world.serving["a"]) == ("Paused", "v2")
    world.command("abort")
    world.work()
    assert world.loaded_models["a"].alias == model


def test_a_switch_back_that_fails_waits_before_its_next_try(world):
    world.serve("v1")
    world.build("v1", samples=SAMPLES, rollout={"steps": [{"replicas": 1}, {"pause": {}}]})
    world.work()
    world.command("abort")
    world.fail_step("a", "unclear")
    assert world.steps == []
    world.wait(2)
    assert world.steps == [("Switch", "a")]


def test_going_back_to_it_needs_no_store(world, model):
    world.finish()
    world.serve("v2")
    world.store_problem = BROKEN
    world.restart_operator()
    world.apply("v1", samples=SAMPLES)
    assert world.steps == [("Switch", "a"), ("Switch", "b")]


def test_an_outage_of_the_store_does_not_pass_for_its_verification(world, model):
    world.store_problem = BROKEN
    world.decide()
    assert {name for name, _ in world.steps} == {"Stage"}


def test_taking_the_samples_out_again_loads_nothing_either(world, model):
    world.finish()
    assert world.serve("v1") == model
    assert world.status.current.samples is None
