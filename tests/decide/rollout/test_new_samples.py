"""A revision that differs only in its samples is checked on the model that already serves."""

import pytest

from tests.decide.world import BROKEN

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


def test_an_outage_of_the_store_does_not_pass_for_its_verification(world, model):
    world.store_problem = BROKEN
    world.decide()
    assert {name for name, _ in world.steps} == {"Stage"}


def test_taking_the_samples_out_again_loads_nothing_either(world, model):
    world.finish()
    assert world.serve("v1") == model
    assert world.status.current.samples is None
