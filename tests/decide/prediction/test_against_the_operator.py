"""A prediction is made first. Then the operator's decisions take the same change step by step."""

from dataclasses import replace

import pytest

from tests.decide.world import World, stored_base
from triton_lora.api.adapter import AdapterSpec
from triton_lora.api.conditions import Failure
from triton_lora.decide.observation import Stored
from triton_lora.decide.prediction.namespace import NamespaceObservation, predict
from triton_lora.identity.parts import own_part


def observed(world, **spec):
    spec = AdapterSpec.model_validate(world.adapter.spec.to_json() | spec)
    adapters = {"support": world.adapter.replace(spec=spec)}
    return NamespaceObservation(
        {"triton": world.pool_view}, {"bert": world.base}, adapters, adapters
    )


def with_store(seen, world):
    keys = predict(seen, world.now).questions.get("triton", {})
    uploads = {"triton": {key: world.store.get(key) for key in keys}}
    return predict(replace(seen, uploads=uploads), world.now)


@pytest.mark.parametrize(
    "change",
    [
        {"scale": 0.5},
        {"scale": 0.5, "replicas": 1},
        {"replicas": 3},
        {"samples": {"uri": "s3://adapters/samples.json"}},
        {"source": {"uri": "s3://adapters/v1"}},
        {"source": {"uri": "s3://adapters/v3"}},
        {"source": {"uri": "https://example.test/v3"}},
    ],
)
def test_it_comes_true(change):
    world = World()
    for pod in "ab":
        world.change(pod, budget=1000)
    world.serve("v1")
    world.serve("v2")
    predicted = with_store(observed(world, **change), world).adapters["support"]

    world.edit(**change)
    jobs = []
    while world.decision.jobs:
        jobs += world.wanted_jobs
        world.finish_jobs()
    world.work()
    for _ in range(3):
        world.wait(600)
        state = world.work()

    builds = ["build" for each in predicted.builds if each.need in ("build", "unknown")]
    assert predicted.jobs + builds == jobs
    assert predicted.revision in (None, world.status.serving)
    assert (predicted.obstacle.reason if predicted.obstacle else "Serving") == state.reason
    if state.kind == "ready":
        assert predicted.placement == world.status.placement
        assert predicted.after.by_pod == world.decision.reservations.by_pod


def test_a_source_that_is_missing_stalls_the_adapter(world):
    world.serve("v1")
    seen = observed(world, source={"uri": "s3://adapters/v2"})
    (read,) = predict(seen, world.now).reads
    missing = {read: Failure(reason="SourceNotFound", message="It is not there.")}

    predicted = predict(replace(seen, missing=missing), world.now).adapters["support"]

    assert (read.source.uri, predicted.obstacle.reason) == ("s3://adapters/v2", "SourceNotFound")


def test_an_edit_of_the_base_is_not_blamed_for_a_source_that_was_missing_before(world):
    failure = Failure(reason="SourceNotFound", message="It is not there.")
    world.apply("v1")
    world.finish_jobs(failure)
    world.base = stored_base(serving={"instances": 2})
    world.base = world.base.replace(metadata=world.base.metadata.replace(generation=2))
    seen = observed(world)
    (read,) = predict(seen, world.now).reads

    predicted = predict(replace(seen, missing={read: failure}), world.now).adapters["support"]

    assert (predicted.obstacle, predicted.earlier_failure) == (None, failure)


def test_files_that_the_store_has_are_not_read_from_their_source(world):
    world.serve("v1")

    assert predict(observed(world, scale=0.5), world.now).reads == []


def test_a_model_that_0_2_stored_for_one_target_is_found(world):
    world.apply("v1")
    world.edit_base(engine={"backend": "onnxruntime"})
    world.finish()
    seen = observed(world, scale=0.5)
    recipe = predict(seen, world.now).adapters["support"].status.candidate.recipe
    world.store[own_part(recipe, world.replicas["a"].target).key] = Stored("upload", size=100)

    (build,) = with_store(seen, world).adapters["support"].builds

    assert build.need == "store"


def test_a_rollout_that_is_paused_is_predicted_to_its_end(world):
    world.serve("v1")
    world.size = 200
    world.build("v2", rollout={"steps": [{"replicas": 1}, {"pause": {}}]})
    assert world.work().reason == "Paused"

    prediction = predict(observed(world), world.now)

    assert prediction.adapters["support"].obstacle is None
    assert [(each.after, each.peak) for each in prediction.memory] == [(300, 450)] * 2
