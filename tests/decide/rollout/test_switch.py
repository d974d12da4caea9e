import pytest

from tests.decide.world import BROKEN, replica
from triton_lora.api.conditions import Failure
from triton_lora.api.recipe import Target
from triton_lora.decide.rollout.faults import ATTEMPTS

SILENT = Failure(reason="ReplicaUnreachable", message="No answer.")


def test_one_replica_loads_first_and_none_switches_until_all_have_verified(world):
    world.replicas["c"] = replica("c")
    world.serve("v1")
    world.build("v2")
    assert world.steps == [("Stage", "a")]
    world.finish_steps()
    assert world.steps == [("Stage", "b"), ("Stage", "c")]
    world.finish_steps("b")
    assert world.steps == [("Stage", "c")]
    world.finish_steps()
    assert world.steps == [("Switch", "a"), ("Switch", "b"), ("Switch", "c")]
    assert world.finish_steps("a", "b").kind == "progressing"
    assert world.finish_steps().kind == "ready"


def test_an_admin_may_have_all_replicas_load_together(world):
    world.serve("v1")
    world.edit_base(loadAllAtOnce=True)
    world.build("v2")
    assert world.steps == [("Stage", "a"), ("Stage", "b")]
    world.finish_steps("a")
    assert world.steps == [("Stage", "b")]


def test_a_switch_that_fails_on_one_replica_puts_the_others_back(world):
    old = world.serve("v1")
    world.build("v2")
    world.finish_steps()
    world.finish_steps()
    world.finish_steps("a")
    assert world.fail_step("b", "artifact").kind == "stalled"
    assert [(step.pod, step.model.name) for step in world.decision.actions] == [("a", old)]


def test_a_first_revision_that_fails_is_withdrawn_where_it_had_got_through(world):
    world.build("v1")
    world.finish_steps()
    world.finish_steps()
    world.finish_steps("a")
    world.fail_step("b", "artifact")
    assert ("Withdraw", "a") in world.steps


def test_an_unclear_fault_is_tried_a_bounded_number_of_times_across_crashes(world):
    world.serve("v1")
    world.build("v2")
    for attempt in range(1, ATTEMPTS):
        assert world.fail_step("a", "unclear").kind == "troubled"
        assert world.steps == []
        world.replicas["a"] = replica("a", incarnation=f"a/{attempt}")
        world.decide()
    assert world.fail_step("a", "unclear").message == BROKEN.message
    assert world.wait(3600).kind == "stalled"
    assert world.steps == []


def test_an_outage_of_the_store_uses_up_no_attempt(world):
    world.build("v1")
    for _ in range(3 * ATTEMPTS):
        assert world.fail_step("a", "store").kind == "troubled"
        world.now = world.decision.wake_at
        world.decide()
    assert world.steps == [("Stage", "a")]


def test_a_slow_load_does_not_hold_up_going_back(world):
    world.serve("v1")
    world.serve("v2")
    world.build("v3")
    world.hold("a", busy=frozenset({world.decision.actions[0].model.name}))
    world.apply("v1")
    assert world.steps == [("Switch", "a"), ("Switch", "b")]


def test_the_previous_revision_stays_for_the_window_and_older_ones_do_not(world):
    first, second, _ = (world.serve(version) for version in ("v1", "v2", "v3"))
    assert world.steps == []
    world.wait(5)
    assert {step.model for step in world.decision.actions} == {first}
    world.finish_steps()
    world.now = world.decision.wake_at
    world.decide()
    assert {step.model for step in world.decision.actions} == {second}


@pytest.mark.parametrize(
    ("alias_state", "state"), [("overdue", "progressing"), ("unknown", "ready")]
)
def test_nothing_is_unloaded_while_an_earlier_switch_could_still_land(world, alias_state, state):
    world.serve("v1")
    world.serve("v2")
    world.hold("a", alias_state=alias_state)
    assert world.wait(3600).kind == state
    assert world.steps == [("Switch", "a"), ("Unload", "b")]
    world.finish_steps()
    world.wait(5)
    assert world.steps == [("Unload", "a")]


def test_a_new_replica_gets_what_serves_and_does_not_disturb_ready(world):
    serving = world.serve("v1")
    world.replicas["c"] = replica("c", admitted=False, pod_ready=False)
    assert world.decide().kind == "ready"
    assert world.status.pods == "2/3"
    world.build("v2")
    assert [step.model.name for step in world.decision.actions if step.pod == "c"] == [serving]


def test_a_replica_that_gets_traffic_but_is_silent_delays_no_other_and_denies_ready(world):
    world.serve("v1")
    world.replicas["a"] = replica("a", problem=SILENT)
    world.build("v2")
    world.finish_steps()
    assert world.steps == [("Switch", "b")]
    assert world.finish_steps().reason == "ReplicaUnreachable"
    assert world.status.serving == world.status.target


def test_a_replica_of_another_kind_gets_a_build_of_its_own(world):
    serving = world.serve("v1")
    other = Target(image="t:1", gpu="L4")
    world.replicas["c"] = replica("c", admitted=False, pod_ready=False, target=other)
    assert world.decide().kind == "ready"
    assert [run.request.step.target for run in world.decision.jobs] == [other]
    assert world.status.replicas[2].state == "AwaitingBuild"
    world.finish_jobs()
    assert world.steps == [("Stage", "c")]
    assert world.decision.actions[0].model.name != serving
