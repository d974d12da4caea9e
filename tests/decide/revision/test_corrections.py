"""After an upgrade, what earlier rules made is inspected again, and replaced only if it differs."""

import pytest

from tests.decide.revision.test_base_pins import NEW, OLD, Base
from tests.decide.world import BROKEN
from triton_lora.api.base_model import BaseModel
from triton_lora.api.recipe import Fit
from triton_lora.decide.base import decide_base
from triton_lora.decide.observation import BaseObservation, JobView, PoolView
from triton_lora.identity.jobs import JobResult
from triton_lora.plugin.rollback import revision_to_restore, rollback_spec

CORRECTED = Fit(task="text-classification", definition=2)
STEPS = {"steps": [{"replicas": 1}, {"pause": {}}]}


def upgrade(world, fit=CORRECTED):
    world.forget("rules")
    world.jobs, world.fit = {}, fit
    return world.decide()


def inspection(world):
    (run,) = world.decision.jobs
    return run.request.step


def test_the_same_recipe_costs_one_inspection_and_moves_nothing(world):
    model = world.serve("v1")
    assert (upgrade(world, world.fit).kind, world.wanted_jobs) == ("ready", ["inspect"])
    assert (world.finish_jobs().kind, world.wanted_jobs, world.steps) == ("ready", [], [])
    assert (world.finish(), len(world.status.history)) == (model, 1)


def test_a_corrected_task_is_exported_again_and_takes_the_steps(world):
    old = world.serve("v1", rollout=STEPS)
    upgrade(world)
    world.finish_jobs()
    assert world.wanted_jobs == ["export"]
    assert world.work().reason == "Paused"
    assert world.loaded_models["b"].alias == old != world.loaded_models["a"].alias
    world.command("promote")
    assert world.finish() != old
    assert (world.status.current.recipe.fit, world.wanted_jobs) == (CORRECTED, [])


@pytest.mark.parametrize("interval", [None, "1h"])
def test_it_keeps_the_files_the_samples_and_the_task(world, interval):
    world.serve("v1", interval=interval, samples={"uri": "s3://adapters/samples.json"})
    before = world.status.current
    world.digests["s3://adapters/v1"] = "overwritten"
    upgrade(world)
    assert (inspection(world).samples, inspection(world).task) == (None, before.recipe.fit.task)
    world.finish()
    after = world.status.current
    assert (after.recipe.adapter, after.samples) == (before.recipe.adapter, before.samples)


def test_missing_files_are_looked_for_at_the_commit_that_served_and_only_once(world):
    world.serve("v1", source={"uri": "hf://acme/lora"})
    current = world.status.current.model_copy(update={"resolved": "hf://acme/lora@1"})
    status = world.status.model_copy(update={"history": [current]})
    world.adapter = world.adapter.model_copy(update={"status": status})
    upgrade(world)
    assert inspection(world).completion.source.uri == "hf://acme/lora@1"
    world.finish()
    world.edit(scale=2)
    assert inspection(world).completion is None


@pytest.mark.parametrize("gave_up", [False, True])
def test_a_refusal_stalls_once_and_what_served_goes_on(world, gave_up):
    world.serve("v1")
    upgrade(world)
    assert world.finish_jobs(BROKEN, gave_up).kind == "stalled"
    assert (world.wait(3600).kind, world.wanted_jobs) == ("stalled", [])
    assert world.serving == {"a": "v1", "b": "v1"}


def test_going_back_needs_no_job_and_is_corrected_afterwards(world):
    first = world.serve("v1")
    world.serve("v2")
    upgrade(world)
    world.apply("v1")
    assert world.wanted_jobs == []
    while world.decision.actions:
        world.finish_steps()
    assert (world.loaded_models["a"].alias, world.wanted_jobs) == (first, ["inspect"])
    assert world.finish() != first


@pytest.fixture(params=["same files", "more files"])
def upgraded(request, world):
    def run():
        if request.param == "more files":
            world.completed = {f"s3://adapters/{v}": f"whole {v}" for v in ("v1", "v2")}
        world.forget("undone", "adapterDigest", "adapterSource", "changes")
        upgrade(world)
        return world.work()

    return run


def test_an_aborted_correction_stays_away_after_an_edit_and_its_revert(world, upgraded):
    old = world.serve("v1", rollout=STEPS)
    upgraded()
    world.command("abort")
    world.edit(scale=2)
    assert world.work().reason == "Aborted"
    world.edit(scale=1)
    assert (world.work().reason, world.loaded_models["a"].alias) == ("Aborted", old)
    world.command("retry")
    assert world.work().reason == "Paused"


@pytest.mark.parametrize("edit", [{}, {"alpha": 4}])
def test_files_that_were_aborted_before_the_upgrade_stay_away(world, upgraded, edit):
    world.digests["s3://adapters/main"] = "s3://adapters/v1"
    old = world.serve("main", interval="1h", rollout=STEPS)
    world.digests["s3://adapters/main"] = "s3://adapters/v2"
    world.wait(3601)
    world.work()
    world.command("abort")
    world.work()
    upgraded()
    world.wait(1)
    world.edit(**edit)
    world.work()
    world.wait(3601)
    assert (world.work().reason, world.loaded_models["a"].alias) == ("Aborted", old)


def test_undo_passes_over_what_was_corrected_and_a_sync_takes_the_steps(world, upgraded):
    world.serve("v1")
    world.serve("v2")
    upgraded()
    way = rollback_spec(world.adapter, revision_to_restore(world.adapter, None, world.base))
    assert (way.spec.source.uri, way.spec.source.digest) == ("s3://adapters/v1", None)
    world.serve("v1")
    world.apply("v2", rollout=STEPS)
    assert world.work().reason == "Paused"


def test_a_retry_looks_again_at_a_source_that_was_gone(world):
    model = world.serve("v1")
    world.completed, world.is_source_gone = {"s3://adapters/v1": "whole"}, True
    upgrade(world, world.fit)
    assert world.finish() == model
    world.is_source_gone = False
    world.command("retry")
    assert world.finish() != model
    assert (world.status.current.recipe.adapter, world.status.current.unconfirmed) == (
        "whole",
        None,
    )


def test_a_bucket_that_is_no_longer_allowed_holds_no_correction_up(world):
    old, pool = world.serve("v1"), world.pool
    world.edit_pool(allowedSources=None)
    world.completed, world.is_source_gone = {"s3://adapters/v1": "whole"}, True
    upgrade(world)
    assert inspection(world).fetch.allowed == inspection(world).completion.allowed == []
    assert world.finish() != old
    assert "allowedSources" in world.status.source_failure.message

    world.pool, world.is_source_gone = pool, False
    world.wait(1)
    world.finish()
    assert world.status.current.recipe.adapter == "whole"


def test_a_retry_looks_again_at_a_base_whose_source_was_gone():
    base = Base("hf://acme/bert")
    base.found["status"]["snapshots"][0]["note"] = "It was gone."
    assert (base.retry("1").kind, base.fetched) == ("ready", ["hf://acme/bert@1"])
    assert (base.retry("2").kind, base.fetched) == ("ready", ["hf://acme/bert@1"])


def test_a_suspended_adapter_is_left_alone(world):
    world.serve("v1")
    world.edit(suspend=True)
    assert (upgrade(world).kind, world.wanted_jobs) == ("ready", [])


def test_adapters_wait_until_their_base_is_complete(world):
    world.serve("v1")
    found = world.base.to_json()
    del found["status"]["snapshots"][0]["rules"]
    complete, world.base = world.base, BaseModel.model_validate(found)
    assert (upgrade(world).kind, world.wanted_jobs) == ("ready", [])
    assert world.apply("v2").reason == "WaitingForBase"
    world.base = complete
    assert world.decide().reason == "Inspecting"


@pytest.mark.parametrize(
    ("result", "state", "digest"),
    [
        (JobResult(digest=OLD), "ready", OLD),
        (JobResult(digest=NEW, resolved="hf://acme/bert@1"), "ready", NEW),
        (JobResult(failure=BROKEN), "stalled", OLD),
    ],
)
def test_a_base_is_completed_once_from_its_commit(world, result, state, digest):
    base = Base("hf://acme/bert")
    del base.found["status"]["snapshots"][0]["rules"]

    def decide(jobs):
        seen = BaseObservation(BaseModel.model_validate(base.found), PoolView(base.pool), jobs)
        decision = decide_base(seen, world.now)
        base.found["status"] = decision.status.to_json()
        return decision

    first = decide({})
    (run,) = first.jobs
    step = run.request.step
    assert (first.state.kind, step.fetch.source.uri) == ("ready", "hf://acme/bert@1")
    assert (step.completes, step.fetch.source.digest) == (OLD, None)

    decide({run.name: JobView(run.name, "", result)})
    assert (decide({}).state.kind, decide({}).jobs, base.digest) == (state, (), digest)


def test_undo_does_not_take_another_base_for_a_correction(world):
    world.serve("v1")
    world.serve("v2")
    world.forget("rules")
    world.edit_base(source={"uri": "hf://acme/bert2"})
    world.finish()
    new, old = world.status.history[:2]
    assert (new.rules or 1) > (old.rules or 1)
    assert revision_to_restore(world.adapter, None, world.base) == old
