import pytest

from tests.decide.world import BROKEN, POOL, stored_base
from triton_lora.api.sources import Source
from triton_lora.decide.revision.allowed_sources import permitted_fetch
from triton_lora.decide.revision.history import HISTORY_KEPT
from triton_lora.errors import Refusal


def test_a_base_is_exported_once_and_a_revert_needs_no_job(world):
    def jobs_for(version):
        world.apply(version)
        jobs = []
        while world.decision.jobs:
            jobs += world.wanted_jobs
            world.finish_jobs()
        world.serve(version)
        return jobs

    assert jobs_for("v1") == ["inspect", "export", "build"]
    assert jobs_for("v2") == ["inspect", "build"]
    assert jobs_for("v1") == []
    world.digests["s3://adapters/copy"] = "s3://adapters/v2"
    assert jobs_for("copy") == ["inspect"]


def test_the_history_is_bounded(world):
    for number in range(HISTORY_KEPT + 3):
        world.serve(f"v{number}")
    assert len(world.status.history) == HISTORY_KEPT
    assert world.status.history[0].source == f"s3://adapters/v{number}"


def test_a_failed_build_is_not_run_again_until_the_spec_changes(world):
    world.serve("v1")
    world.apply("v2")
    world.finish_jobs()
    assert world.finish_jobs(failure=BROKEN).kind == "stalled"
    world.jobs.clear()
    assert world.wait(86400).kind == "stalled"
    assert world.wanted_jobs == []
    world.edit(rollout={"deadline": "2h"})
    assert world.wanted_jobs == ["inspect"]


def test_how_a_job_ended_under_an_earlier_spec_is_not_held_against_a_new_one(world):
    world.apply("v1")
    world.finish_jobs()
    world.finish_jobs(failure=BROKEN)
    world.edit(rollout={"deadline": "2h"})
    world.finish_jobs()
    assert world.wanted_jobs == ["export"]


def test_without_its_base_an_adapter_goes_on_serving_and_filling(world):
    world.serve("v1")
    world.base = None
    del world.loaded_models["b"]
    assert world.decide().reason == "BaseModelNotFound"
    assert world.steps == [("Stage", "b")]


def test_an_edit_of_the_base_that_changes_no_bytes_leaves_the_adapter_ready(world):
    world.serve("v1")
    assert world.edit_base(allowedSources=[{"prefix": "s3://adapters"}]).kind == "ready"
    assert world.wanted_jobs == []


def test_new_serving_settings_are_a_new_revision_with_no_job(world):
    first = world.serve("v1")
    world.edit_base(serving={"instances": 2})
    assert world.wanted_jobs == []
    assert world.steps == [("Stage", "a")]
    assert world.finish() != first
    assert world.status.current.serving.instances == 2

    world.edit_base()
    assert world.steps == [("Switch", "a"), ("Switch", "b")]
    assert world.finish() == first


def test_going_back_to_old_bytes_takes_todays_serving_settings(world):
    world.serve("v1")
    world.serve("v2")
    world.edit_base(serving={"instances": 2})
    world.finish()
    world.apply("v1")
    assert world.wanted_jobs == []
    assert world.status.candidate.serving.instances == 2


def test_a_base_on_another_pool_is_refused_while_the_adapter_serves_on(world):
    world.serve("v1")
    world.base = stored_base(pool="other")
    assert world.decide().reason == "PoolChanged"
    assert world.status.condition("Available").status == "True"


def test_a_source_is_followed_only_on_request(world):
    world.serve("v1")
    world.wait(86400)
    assert world.wanted_jobs == []

    first = world.status.serving
    assert world.apply("v1", interval="1m").kind == "ready"
    assert world.wanted_jobs == ["inspect"]
    assert world.finish_jobs().kind == "ready"
    world.digests["s3://adapters/v1"] = "moved"
    world.wait(59)
    assert world.wanted_jobs == []
    world.wait(1)
    assert world.finish_jobs().reason == "Building"
    assert world.status.target != first


def test_a_followed_source_that_goes_bad_stalls_and_recovers_by_itself(world):
    world.serve("v1", interval="1m")
    world.wait(60)
    assert world.finish_jobs(failure=BROKEN).kind == "stalled"
    world.wait(60)
    assert world.finish_jobs().kind == "ready"


def test_a_followed_source_that_cannot_be_reached_is_reported_and_stalls_nothing(world):
    world.serve("v1", interval="1m")
    world.wait(60)
    state = world.finish_jobs(BROKEN, gave_up=True)
    assert state.kind == "ready"
    assert BROKEN.message in state.message
    world.wait(60)
    assert BROKEN.message not in world.finish_jobs().message


ALLOWED = [
    {"prefix": "s3://team/a"},
    {"prefix": "s3://team/a/private", "secretRef": {"name": "private"}},
    {"prefix": "hf://acme", "secretRef": {"name": "token"}},
    {"prefix": "s3://models"},
]


@pytest.mark.parametrize(
    ("allowed", "uri", "secret"),
    [
        (None, "hf://anyone/lora", None),
        (None, "s3://adapters/x", None),
        (None, "s3://models/tritonic", None),
        (ALLOWED, "s3://team/a/x", None),
        (ALLOWED, "s3://team/a/private/x", "private"),
        (ALLOWED, "s3://team/a/privateer", None),
        (ALLOWED, "hf://acme/lora@main", "token"),
    ],
)
def test_a_source_gets_the_credentials_of_its_longest_prefix(allowed, uri, secret):
    fetch = permitted_fetch(Source(uri=uri), stored_base(allowedSources=allowed), POOL)
    assert (fetch.access.secret_ref and fetch.access.secret_ref.name) == secret


@pytest.mark.parametrize(
    ("allowed", "uri"),
    [
        (None, "https://files.example/lora.safetensors"),
        (None, "pvc://claim/lora"),
        (None, "oci://registry.example/lora:1"),
        (None, "s3://models/triton/support--0123456789ab"),
        (None, "s3://models"),
        (None, "s3://models/other/../triton"),
        ([], "hf://anyone/lora"),
        (ALLOWED, "hf://anyone/lora"),
        (ALLOWED, "hf://acme-fake/lora"),
        (ALLOWED, "s3://team/ab"),
        (ALLOWED, "s3://team/a/%2e%2e/b"),
        (ALLOWED, "s3://models/triton/x"),
    ],
)
def test_any_other_source_is_refused(allowed, uri):
    with pytest.raises(Refusal) as refusal:
        permitted_fetch(Source(uri=uri), stored_base(allowedSources=allowed), POOL)
    assert refusal.value.reason in ("SourceNotAllowed", "InvalidSource")


@pytest.mark.parametrize(("store", "kept"), [("s3://models/triton", 2), ("s3://models/other", 0)])
def test_the_history_follows_a_renamed_pool_as_long_as_the_store_is_the_same(world, store, kept):
    world.serve("v1")
    world.serve("v2")
    renamed = world.pool.to_json()
    renamed["metadata"]["name"], renamed["spec"]["store"]["uri"] = "renamed", store
    world.pool = type(world.pool).model_validate(renamed)
    state = world.edit_base(pool="renamed")
    assert (len(world.status.history), state.kind == "ready") == (kept, bool(kept))
    assert world.wanted_jobs == []
