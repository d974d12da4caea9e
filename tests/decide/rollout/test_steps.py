import pytest

from tests.decide.world import replica
from triton_lora.api.conditions import Failure
from triton_lora.api.recipe import Target
from triton_lora.api.rollout import Counters, Traffic
from triton_lora.decide.rollout.analysis import traffic_between
from triton_lora.decide.rollout.steps import replica_count
from triton_lora.identity.signature import Signature

CANARY, PAUSE = {"replicas": 1}, {"pause": {}}
ANALYSIS = {"analysis": {"duration": "60s", "minRequests": 100}}
ALL_OLD = dict.fromkeys("abcd", "v1")
ON_CANARY = ALL_OLD | {"a": "v2"}


def update(world, *steps, **rollout):
    world.replicas = {pod: world.replicas.get(pod) or replica(pod) for pod in "abcd"}
    world.serve("v1")
    world.apply("v2", rollout={"steps": list(steps)} | rollout)
    return world.work()


@pytest.mark.parametrize(
    ("amount", "total", "count"),
    [
        (1, 4, 1),
        (9, 4, 4),
        ("1%", 4, 1),
        ("26%", 4, 2),
        ("99%", 4, 3),
        ("100%", 4, 4),
        ("5%", 1, 1),
    ],
)
def test_how_many_replicas_a_step_takes(amount, total, count):
    assert replica_count(amount, total) == count


def test_steps_are_taken_in_order_and_the_other_replicas_load_nothing(world):
    timed = {"pause": {"duration": "10m"}}
    assert update(world, CANARY, timed, {"replicas": "50%"}, PAUSE).reason == "Pausing"
    assert world.serving == ON_CANARY
    assert [len(world.loaded_models[pod].loaded) for pod in "abcd"] == [2, 1, 1, 1]
    assert world.wait(599).reason == "Pausing"
    world.wait(1)
    assert world.work().reason == "Paused"
    assert world.serving == ON_CANARY | {"b": "v2"}
    assert world.wait(10**6).reason == "Paused"
    assert not world.command("promote")
    world.finish()
    assert set(world.serving.values()) == {"v2"}


def test_a_pause_may_come_before_any_traffic_or_after_all(world):
    assert update(world, PAUSE, {"replicas": "100%"}, PAUSE).reason == "Paused"
    assert world.serving == ALL_OLD
    world.command("promote")
    assert world.work().reason == "Paused"
    assert world.status.serving != world.status.target


def test_a_promotion_passes_one_step_of_one_revision(world):
    update(world, CANARY, PAUSE, PAUSE, PAUSE, PAUSE)
    revision = world.status.target
    assert "under way is" in world.command("promote", "0123456789ab")[0]
    assert world.status.progress.passed == 1
    world.command("promote", revision)
    world.wait(1)
    assert world.status.progress.passed == 2
    world.command("promote", f"{revision}/again")
    assert world.status.progress.passed == 3
    world.command("promote", f"{revision}/full")
    world.finish()
    world.apply("v3", rollout={"steps": [CANARY, PAUSE]})
    assert world.work().reason == "Paused"


def test_an_early_promotion_does_not_skip_the_analysis_that_follows(world):
    world.serve("v1")
    world.build("v2", rollout={"steps": [CANARY, ANALYSIS]})
    assert "no pause or analysis" in world.command("promote")[0]
    assert world.work().reason == "Analyzing"


def test_an_abort_outlasts_every_edit_until_a_retry(world):
    update(world, CANARY, PAUSE)
    revision = world.status.target
    world.command("abort")
    assert world.steps == [("Switch", "a")]
    for disturb in (
        lambda: world.command("abort", ""),
        lambda: world.edit(replicas=4),
        lambda: world.edit(rollout={"steps": [CANARY, PAUSE], "deadline": "2h"}),
        lambda: world.edit_base(loadAllAtOnce=True),
        lambda: world.command("retry", "0123456789ab"),
    ):
        disturb()
        assert (world.work().reason, world.serving) == ("Aborted", ALL_OLD)
    world.command("abort", revision)
    world.command("retry", revision)
    assert world.wanted_jobs == []
    assert (world.work().reason, world.serving) == ("Paused", ON_CANARY)
    assert [each.outcome for each in world.status.rollouts] == [
        "Progressing",
        "Aborted",
        "Succeeded",
    ]


def test_an_abort_outlasts_the_loss_of_the_base(world):
    update(world, CANARY, PAUSE)
    world.command("abort")
    base, world.base = world.base, None
    world.decide()
    world.base = base
    world.decide()
    assert (world.work().reason, world.serving) == ("Aborted", ALL_OLD)


def test_a_reverted_revision_may_be_applied_again(world):
    update(world, CANARY, PAUSE)
    world.command("abort")
    world.serve("v1")
    world.serve("v2")


def test_scaling_does_not_try_a_failed_revision_again(world):
    world.serve("v1")
    world.build("v2")
    world.fail_step("a", "artifact")
    assert world.edit(replicas=2).kind == "stalled"
    assert (world.wanted_jobs, world.steps) == ([], [])


def test_first_revisions_and_rollbacks_skip_the_steps_that_the_base_gives(world):
    world.serve("v0")
    world.edit_base(rollout={"steps": [CANARY, PAUSE]})
    world.apply("v1")
    assert world.work().reason == "Paused"
    world.serve("v1", rollout={"steps": []})
    world.apply("v0")
    assert (world.wanted_jobs, world.steps) == ([], [("Switch", "a"), ("Switch", "b")])
    world.finish()
    assert [each.rollback for each in world.status.rollouts] == [True, False, False]


def test_a_newer_spec_takes_the_canary_back(world):
    update(world, CANARY, PAUSE, PAUSE)
    world.command("promote")
    world.apply("v3", rollout={"steps": [CANARY, PAUSE, PAUSE]})
    assert world.steps == [("Switch", "a")]
    world.work()
    assert (world.serving["a"], world.status.progress.passed) == ("v3", 1)
    assert world.status.rollouts[1].outcome == "Superseded"


@pytest.mark.parametrize(
    ("new", "old", "early", "late"),
    [
        ((100, 0, 1), (100, 0, 1), "Analyzing", "Verifying"),
        ((99, 0, 1), (100, 0, 1), "Analyzing", "Inconclusive"),
        ((100, 0, 1), (99, 0, 1), "Analyzing", "Inconclusive"),
        ((10, 90, 1), (5, 0, 1), "AnalysisFailed", "AnalysisFailed"),
        ((0, 0, 1), (0, 0, 1), "Analyzing", "Inconclusive"),
        ((90, 10, 1), (100, 0, 1), "AnalysisFailed", "AnalysisFailed"),
        ((90, 10, 1), (90, 10, 1), "Analyzing", "Verifying"),
        ((87, 13, 1), (90, 10, 1), "Analyzing", "Inconclusive"),
        ((8700, 1300, 1), (9000, 1000, 1), "AnalysisFailed", "AnalysisFailed"),
        ((0, 100, 1), (0, 100, 1), "Analyzing", "Inconclusive"),
        ((100, 0, 15), (100, 0, 10), "Analyzing", "Verifying"),
        ((100, 0, 16), (100, 0, 10), "Analyzing", "AnalysisFailed"),
    ],
)
def test_what_an_analysis_makes_of_the_traffic(world, new, old, early, late):
    update(world, CANARY, ANALYSIS)
    world.call("a", *new)
    world.call("b", *old)
    assert (world.wait(59).reason, world.wait(1).reason) == (early, late)


def test_a_passed_analysis_keeps_its_figures_until_the_next_one_begins(world):
    update(world, CANARY, ANALYSIS, PAUSE, ANALYSIS)
    world.call("a", 120)
    world.call("b", 150)
    assert world.wait(60).reason == "Paused"
    for suspend in (True, False):
        world.edit(suspend=suspend)
        measured = world.status.progress.measurement
        assert (measured.new.requests, measured.old.requests) == (120, 150)
    world.command("promote")
    assert world.status.progress.measurement.new.requests == 0


def test_requests_from_before_the_step_do_not_count(world):
    update(world, CANARY, PAUSE, ANALYSIS)
    world.call("a", 1000)
    world.call("b", 1000)
    world.command("promote")
    assert world.wait(60).reason == "Inconclusive"


def test_a_canary_is_compared_with_its_own_past_where_no_peer_has_its_gpu(world):
    world.change("a", target=Target(image="t:1", gpu="slow"))
    world.serve("v1")
    world.call("a", 500, milliseconds=50)
    update(world, ANALYSIS)
    world.call("a", 100, milliseconds=50)
    world.call("b", 100, milliseconds=1)
    world.wait(60)
    world.finish()


def test_an_analysis_that_stays_inconclusive_ends_at_the_deadline(world):
    update(world, CANARY, ANALYSIS, deadline="5m")
    world.call("a", 3)
    assert world.wait(359).reason == "Inconclusive"
    state = world.wait(1)
    assert (state.kind, state.reason) == ("stalled", "RolloutDeadlineExceeded")
    assert "0 of 3 requests" in state.message
    world.work()
    assert world.serving == ALL_OLD


def test_the_deadline_counts_loads_but_not_builds(world):
    world.serve("v1")
    world.apply("v2", rollout={"deadline": "1m"})
    world.finish_jobs()
    assert world.wait(3600).kind == "progressing"
    world.finish_jobs()
    assert world.wait(59).reason == "Verifying"
    assert world.wait(1).reason == "RolloutDeadlineExceeded"


@pytest.mark.parametrize("crash", [{"incarnation": "a/1"}, {"address": None, "pod_ready": False}])
def test_a_canary_that_crashes_fails_the_rollout(world, crash):
    update(world, CANARY, ANALYSIS)
    world.change("a", **crash)
    assert world.decide().reason == "CanaryRestarted"


def test_a_canary_that_hangs_is_not_replaced_but_one_that_is_deleted_is(world):
    update(world, CANARY, ANALYSIS)
    world.change("a", problem=Failure(reason="ReplicaUnreachable", message=""), pod_ready=False)
    world.decide()
    assert world.steps == []
    del world.replicas["a"]
    world.decide()
    assert world.steps == [("Stage", "b")]


def test_another_interface_needs_consent_but_going_back_does_not(world):
    world.serve("v1")
    world.tensors = ("output logits FP32 [3]",)
    world.build("v2")
    assert (world.decision.state.reason, world.steps) == ("InterfaceChanged", [])
    assert "adds output logits FP32 [3]" in world.decision.state.message
    world.edit(rollout={"allowInterfaceChange": True})
    assert world.wanted_jobs == []
    world.finish()
    world.serve("v1")


@pytest.mark.parametrize(
    ("more", "reason"),
    [("output hidden FP32 [8]", "Serving"), ("input ids INT64 [-1]", "InterfaceChanged")],
)
def test_a_further_output_breaks_no_client(world, more, reason):
    world.serve("v1")
    world.tensors += (more,)
    world.apply("v2")
    assert world.work().reason == reason


MANY = [f"class {number}" for number in range(1000)]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (["bad", "good"], ["bad", "good"], "Serving"),
        (["bad", "good"], ["good", "bad"], "InterfaceChanged"),
        (["bad", "good"], ["LABEL_0", "LABEL_1"], "InterfaceChanged"),
        (MANY, [*MANY[:-2], *MANY[:-3:-1]], "InterfaceChanged"),
        (None, ["bad", "good"], "Serving"),
    ],
)
def test_renamed_or_reordered_labels_need_consent(world, old, new, reason):
    for version, labels in (("v1", old), ("v2", new)):
        signature = Signature(inputs=[], outputs=[], max_batch_size=1, labels=labels)
        world.labels = signature.describe_labels()
        world.apply(version)
        state = world.work()
    assert state.reason == reason
    assert len(state.message) < 500


@pytest.mark.parametrize(("largest", "reason"), [(4, "InterfaceChanged"), (16, "Serving")])
def test_only_a_smaller_batch_breaks_clients(world, largest, reason):
    world.serve("v1")
    world.edit_base(engine={"maxBatchSize": largest})
    assert world.work().reason == reason


def test_a_suspended_adapter_starts_nothing_but_fills_new_pods(world):
    world.serve("v1")
    assert world.edit(suspend=True).kind == "ready"
    assert world.apply("v2", suspend=True).reason == "Suspended"
    assert world.wanted_jobs == []
    world.replicas["c"] = replica("c", admitted=False, pod_ready=False)
    world.decide()
    world.work()
    assert world.serving == dict.fromkeys("abc", "v1")
    world.serve("v2")


def test_suspending_holds_a_rollout_and_its_clock_but_not_an_abort(world):
    update(world, CANARY, {"pause": {"duration": "1m"}})
    world.edit(suspend=True)
    world.wait(10**6)
    assert "suspended" in world.command("promote")[0]
    assert (world.work().reason, world.serving) == ("Suspended", ON_CANARY)
    assert world.edit(suspend=False).reason == "Pausing"
    world.edit(suspend=True)
    world.command("abort")
    assert (world.work().reason, world.serving) == ("Aborted", ALL_OLD)


def test_the_log_of_rollouts_is_bounded(world):
    for number in range(25):
        world.serve(f"v{number}")
    assert len(world.status.rollouts) == 20
    assert world.status.rollouts[0].digest == world.status.current.recipe.adapter


def test_clients_that_call_the_revision_by_its_own_name_count_in_an_analysis():
    start = Counters(reached=2, revision=Traffic(succeeded=2, microseconds=9))
    own = Traffic(succeeded=30, failed=10, microseconds=300)
    end = Counters(reached=42, revision=start.revision.plus(own))

    assert traffic_between(start, end) == own
    through_alias = Traffic(succeeded=29, failed=20, microseconds=310)
    assert traffic_between(start, end.replace(front=through_alias)).microseconds == 310
