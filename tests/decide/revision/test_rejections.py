"""What was aborted stays away, whichever edit gives it another revision id."""

import json
from pathlib import Path

import pytest

from tests.decide.world import BROKEN, with_snapshot
from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.recipe import Fit
from triton_lora.decide.revision import resolve
from triton_lora.identity.keys import short_fingerprint

STEPS = {"steps": [{"replicas": 1}, {"pause": {}}]}
SINCE_FORMAT_1 = ("adapterDigest", "adapterSource", "changes", "earlierRejections")


def upgrade_the_operator(world, monkeypatch):
    """To a release that asks in other words, and whose inspection finds another fit."""
    monkeypatch.setattr(resolve, "short_fingerprint", lambda *parts: short_fingerprint(2, *parts))
    world.fit = Fit(task="text-classification", graph={"definition": 2})
    world.decide()


def copy_the_files(world, _):
    source = world.adapter.spec.source.uri
    world.digests["s3://adapters/copy"] = world.digests.get(source, source)
    world.edit(source={"uri": "s3://adapters/copy"})


def editing_base(**changes):
    def edit(world, _):
        spec = world.base.spec.to_json()
        merged = {key: spec.get(key, {}) | value for key, value in changes.items()}
        world.edit_base(**spec | merged)

    return edit


EDITS = {
    "serving": editing_base(serving={"instances": 2}),
    "engine": editing_base(engine={"maxBatchSize": 16}),
    "base": editing_base(source={"uri": "hf://acme/bert@2"}),
    "samples": lambda world, _: world.edit(samples={"uri": "s3://adapters/samples.json"}),
    "alpha": lambda world, _: world.edit(alpha=4),
    "address": copy_the_files,
    "upgrade": upgrade_the_operator,
}
UPDATES = {
    "bytes": lambda world: world.apply("v2", rollout=STEPS),
    "scale": lambda world: world.edit(scale=2),
    "precision": lambda world: world.edit_base(engine={"precision": "fp16"}),
}


def abort(world):
    assert world.work().reason == "Paused"
    aborted = world.status.target
    assert not world.command("abort")
    assert world.work().reason == "Aborted"
    return aborted


def aliases(world):
    return {each.alias for each in world.loaded_models.values()}


@pytest.mark.parametrize("is_from_format_1", [False, True])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("update", UPDATES)
def test_no_edit_brings_an_aborted_update_back(world, monkeypatch, update, edit, is_from_format_1):
    serving = world.serve("v1", rollout=STEPS)
    UPDATES[update](world)
    abort(world)
    if is_from_format_1:
        world.forget(*SINCE_FORMAT_1)
    built = len(world.store)

    EDITS[edit](world, monkeypatch)

    assert (world.work().reason, aliases(world), len(world.store)) == ("Aborted", {serving}, built)
    assert not world.command("retry")
    assert world.work().reason == "Paused"


def test_what_serves_goes_on_to_other_settings_once_the_aborted_one_is_reverted(world):
    world.serve("v1", rollout=STEPS)
    world.edit(scale=2)
    abort(world)
    assert "scale=2" in world.edit_base(serving={"instances": 2}).message
    world.edit(scale=1)
    assert world.work().reason == "Paused"


@pytest.mark.parametrize("other", [{"scale": 3}, {"source": {"uri": "s3://adapters/v2"}}])
def test_an_aborted_setting_holds_back_no_other_value_and_no_other_files(world, other):
    world.serve("v1", rollout=STEPS)
    world.edit(scale=2)
    abort(world)
    world.edit(**other)
    assert world.work().reason == "Paused"


def test_a_second_abort_does_not_lift_the_first(world):
    serving = world.serve("v1")
    for version in ("v2", "v3"):
        world.apply(version, rollout=STEPS)
        abort(world)
    world.apply("v2", rollout=STEPS)
    assert (world.work().reason, aliases(world)) == ("Aborted", {serving})
    world.command("retry")
    assert world.work().reason == "Paused"
    world.apply("v3", rollout=STEPS)
    assert world.work().reason == "Aborted"


def test_the_retry_of_a_mistyped_address_lifts_no_abort(world):
    world.serve("v1")
    world.apply("v2", rollout=STEPS)
    abort(world)
    world.apply("typo")
    world.finish_jobs(BROKEN)
    world.command("retry", "now")
    world.apply("v2", rollout=STEPS)
    assert world.work().reason == "Aborted"


def test_a_retry_may_name_the_revision_that_was_aborted(world):
    world.serve("v1")
    world.apply("v2", rollout=STEPS)
    aborted = abort(world)
    world.edit_base(serving={"instances": 2})
    assert not world.command("retry", aborted)
    assert world.work().reason == "Paused"


def test_an_edit_of_the_base_does_not_look_at_the_aborted_address_again(world):
    world.serve("v1")
    world.apply("v2", rollout=STEPS)
    abort(world)
    world.digests["s3://adapters/v2"] = "overwritten"
    world.edit_base(engine={"precision": "fp16"})
    assert world.work().reason == "Aborted"


def test_a_followed_source_does_not_bring_aborted_bytes_back_after_a_rebuild(world):
    world.serve("main", interval="1m", rollout=STEPS)
    world.digests["s3://adapters/main"] = "bad"
    world.wait(60)
    abort(world)
    world.wait(1)
    world.edit_base(engine={"precision": "fp16"})
    assert world.work().reason == "Paused"
    world.command("promote")
    serving = world.finish()

    world.wait(60)

    assert (world.work().reason, aliases(world)) == ("Aborted", {serving})


def test_an_abort_outlasts_a_move_to_a_pool_with_another_store(world):
    world.serve("v1")
    world.apply("v2", rollout=STEPS)
    abort(world)
    moved = world.pool.to_json()
    moved["metadata"]["name"], moved["spec"]["store"]["uri"] = "other", "s3://models/other"
    world.pool, world.loaded_models = type(world.pool).model_validate(moved), {}
    spec = world.base.spec.model_copy(update={"pool": "other"})
    world.base = with_snapshot(world.base.model_copy(update={"spec": spec}), world.pool)
    world.decide()
    assert (world.work().reason, world.serving) == ("Aborted", {})


@pytest.mark.parametrize("has_candidate", [True, False])
def test_an_abort_that_format_1_stored_binds_to_the_bytes(world, has_candidate):
    path = Path(__file__).parents[2] / "identity/format-1/aborted-rollout.json"
    found = json.loads(path.read_text())["LoraAdapter"]
    world.digests["s3://adapters/v2"] = found["status"]["candidate"]["recipe"]["adapter"]
    if not has_candidate:
        del found["status"]["candidate"], found["status"]["failure"]
    world.adapter = LoraAdapter.model_validate(found)

    world.edit_base(serving={"instances": 2})

    assert world.work().reason == "Aborted"
    assert world.status.target != found["status"]["rejection"]["revision"]
