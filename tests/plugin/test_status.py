"""What status says, what it does not trust, and which commands apply."""

from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest

from tests.decide import world as worlds
from tests.decide.build.test_engines import LLM, SIDECAR
from tests.decide.world import World, stored_base
from triton_lora.api.conditions import Failure
from triton_lora.api.rollout import Measurement, Traffic
from triton_lora.backends.registry import Defaults
from triton_lora.decide.observation import AdapterObservation
from triton_lora.errors import Refusal
from triton_lora.plugin.history import entries_of
from triton_lora.plugin.rollout_state import rollout_state
from triton_lora.plugin.screen import screen
from triton_lora.plugin.steering import Request, annotation_for
from triton_lora.plugin.summary import summary_of
from triton_lora.plugin.text import span

MISFIT = Failure(reason="Misfit", message="It does not fit.")


def edited(resource, **metadata):
    return resource.replace(metadata=resource.metadata.replace(**metadata))


def verdict(world):
    return rollout_state(world.adapter, world.base, world.pool).verdict


def shown(world):
    summary = summary_of(
        world.adapter, rollout_state(world.adapter), world.base, budgets={"a": 2**30}
    )
    return "\n".join(line.plain for line in screen(summary, world.now, "t", " -n ml"))


def reach(world, step):
    world.serve("v1")
    world.build("v2", rollout={"steps": [{"replicas": 1}, step]})
    while world.decision.actions:
        world.finish_steps()


def give(world, command, **options):
    value = annotation_for(world.adapter, Request(command, **options))
    annotations = world.adapter.metadata.annotations | {f"triton-lora.dev/{command}": value}
    world.adapter = edited(world.adapter, annotations=annotations)


def test_a_status_that_is_behind_the_spec_is_not_trusted(world):
    world.serve("v1")
    assert verdict(world) == "RolledOut"

    world.adapter = edited(world.adapter, generation=2)

    assert verdict(world) == "Pending"


@pytest.mark.parametrize("has_snapshot", [True, False])
def test_a_status_that_is_behind_the_base_is_not_trusted(world, has_snapshot):
    world.serve("v1")
    base = edited(stored_base(source={"uri": "hf://acme/other"}), generation=2)

    world.base = base if has_snapshot else base.replace(status=world.base.status)

    assert verdict(world) == "Pending"
    world.decide()
    assert verdict(world) != "Pending"


def edit_base_unseen(world, **spec):
    world.base = edited(stored_base(**spec), generation=world.base.metadata.generation + 1)


@pytest.fixture
def llm_by_default(monkeypatch):
    defaults = Defaults("tensorrt-llm")
    monkeypatch.setattr(worlds, "Defaults", lambda: defaults)
    monkeypatch.setattr(
        worlds, "AdapterObservation", partial(AdapterObservation, defaults=defaults)
    )


def test_an_edit_of_the_base_that_will_be_refused_is_awaited(world):
    world.serve("v1")

    edit_base_unseen(world, engine=LLM)

    assert verdict(world) == "Pending"
    world.decide()
    assert verdict(world) == "Stalled"


def test_a_stall_is_not_trusted_once_the_pool_is_repaired(world):
    world.serve("v1")
    world.edit_pool(sidecar=SIDECAR)
    world.edit_base(engine=LLM)
    repaired = world.pool
    world.edit_pool()
    assert verdict(world) == "Stalled"

    world.pool = repaired

    assert verdict(world) == "Pending"


def test_a_stall_that_comes_of_the_default_backend_is_not_awaited(world, llm_by_default):
    assert world.apply("v1").reason == "SidecarNeeded"

    assert verdict(world) == "Stalled"


def test_a_stall_that_comes_of_another_pool_is_not_awaited(world, monkeypatch):
    taken = replace(world.pool_view, store_problem=Failure(reason="StoreTaken", message="Taken."))
    monkeypatch.setattr(World, "pool_view", taken)
    assert world.apply("v1").reason == "StoreTaken"

    assert verdict(world) == "Stalled"


def test_an_edit_of_the_base_is_awaited_whatever_the_default_backend(world, llm_by_default):
    world.apply("v1", mode="Runtime")
    world.edit_pool(sidecar=SIDECAR)
    world.finish()
    assert verdict(world) == "RolledOut"

    edit_base_unseen(world, engine={"precision": "fp16"})

    assert verdict(world) == "Pending"


def test_a_failure_is_not_trusted_once_a_retry_is_asked_for(world):
    world.apply("v1")
    world.finish_jobs(MISFIT)
    assert verdict(world) == "Stalled"

    give(world, "retry")

    assert verdict(world) == "Pending"
    world.decide()
    assert verdict(world) == "Progressing"


def test_a_pause_shows_the_steps_the_canary_and_what_to_do(world):
    reach(world, {"pause": {}})

    lines = [" ".join(line.split()) for line in shown(world).splitlines()]

    assert {"Status: Paused", "1 Passed switch 1 replica", "Waiting switch all replicas"} < {*lines}
    assert "t promote support -n ml # pass this step" in lines
    assert sum(f"{world.status.target} (canary)" in line for line in lines) == 1


def test_an_analysis_shows_its_figures(world):
    reach(world, {"analysis": {}})
    new = Traffic(succeeded=30, failed=10, microseconds=90_000)
    progress = world.status.progress.replace(measurement=Measurement(new=new))
    status = world.status.replace(progress=progress)
    world.adapter = world.adapter.replace(status=status)

    assert "new 40 25.00% 3.0ms old 0 - - limit >= 100" in " ".join(shown(world).split())


def test_a_passed_analysis_keeps_its_figures(world):
    world.serve("v1")
    analysis = {"analysis": {"duration": "5s", "minRequests": 10}}
    world.build("v2", rollout={"steps": [{"replicas": 1}, analysis, {"pause": {}}]})
    world.work()
    for pod in "ab":
        world.call(pod, succeeded=20)
    assert world.wait(10).reason == "Paused"

    assert "Analysis of step 2 REQUESTS ERRORS MEAN LATENCY new 20" in " ".join(
        shown(world).split()
    )


def test_the_models_are_named_as_in_tritons_metrics(world):
    reach(world, {"pause": {}})

    words = " ".join(shown(world).split())

    old, new = (world.loaded_models[pod].alias for pod in "ba")
    assert f'serving model="{old}" candidate model="{new}"' in words


def suggested(world):
    summary = summary_of(world.adapter, rollout_state(world.adapter), world.base)
    return [each.command.split()[0] for each in summary.next]


@pytest.mark.parametrize(
    ("reason", "commands"),
    [
        ("AdapterMismatch", ["logs", "undo"]),
        ("SourceNotFound", ["logs", "retry", "undo"]),
        ("Evicted", ["logs", "retry", "undo"]),
    ],
)
def test_retry_is_suggested_only_where_the_cause_can_go_away(world, reason, commands):
    world.serve("v1")
    world.apply("v2")
    world.finish_jobs(Failure(reason=reason, message="It failed."))

    assert suggested(world) == commands


def test_an_abort_can_be_retried_or_undone(world):
    reach(world, {"pause": {}})
    world.command("abort")

    assert suggested(world) == ["retry", "undo"]


def test_undo_is_not_suggested_for_a_stall_that_the_pool_or_the_base_has_caused(world):
    world.serve("v1")
    assert world.edit_pool(allowedSources=[]).reason == "SourceNotAllowed"
    assert suggested(world) == []

    world.edit_pool()
    world.edit_base(engine={"maxBatchSize": 2})
    world.apply("v2")
    assert world.work().reason == "InterfaceChanged"
    assert suggested(world) == ["abort"]


def test_only_a_pod_that_has_failed_is_shown_as_failed(world):
    world.build("v1")
    world.fail_step("a", "artifact")

    summary = summary_of(world.adapter, rollout_state(world.adapter))

    assert [each.state for each in world.status.replicas] == ["Failed", "Failed"]
    assert [each.state for each in summary.replicas] == ["Failed", "NotLoaded"]


def test_text_from_the_cluster_stays_text(world):
    world.apply("v1", source={"uri": "s3://adapters/[bold]v1"})
    world.finish_jobs(Failure(reason="Misfit", message="[/red] \x1b[2J\nnext"))

    assert "s3://adapters/[bold]v1" in shown(world)
    assert r"[/red] \x1b[2J next" in shown(world)


@pytest.mark.parametrize(
    ("command", "options", "reason"),
    [
        ("promote", {}, "Verifying"),
        ("promote", {"full": True}, "Verifying"),
        ("abort", {}, "Aborted"),
    ],
)
def test_the_operator_acts_on_what_a_command_writes(world, command, options, reason):
    reach(world, {"pause": {}})

    give(world, command, guard=world.status.target[:6], **options)

    assert world.decide().reason in (reason, "Switching")
    assert verdict(world) != "Pending"


def test_a_command_that_would_not_apply_is_refused(world):
    def refused(command, cause, **options):
        with pytest.raises(Refusal, match=cause):
            give(world, command, **options)

    world.serve("v1")
    refused("promote", "no rollout is under way")
    refused("abort", "use undo")
    refused("retry", "nothing has failed")
    world.build("v2", rollout={"steps": [{"replicas": 1}]})
    refused("promote", "no pause or analysis")
    refused("abort", f"its revision is {world.status.target}", guard=world.status.serving)
    refused("abort", "its revision is", guard="")


def test_history_marks_what_serves_and_what_can_come_back(world):
    for number in range(11):
        world.serve(f"v{number}")
    world.serve("v9")

    entries = entries_of(world.adapter)

    assert [each.serving for each in entries] == [True] + [False] * 11
    assert [each.restorable for each in entries] == [True] * 11 + [False]
    assert entries[0].rollback


def test_spans_keep_their_two_largest_units():
    spans = [span(timedelta(seconds=each)) for each in (-1, 59, 61, 3605, 90_000)]

    assert spans == ["0s", "59s", "1m1s", "1h", "1d1h"]
