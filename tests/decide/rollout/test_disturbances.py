"""A second event in the middle of a swap, a move or a canary. Each revision takes 150 bytes."""

import pytest

from tests.decide.world import World, replica, stored_base
from triton_lora.api.conditions import Failure
from triton_lora.decide.observation import Reservation, Reservations

CANARY = {"replicas": 1}
PAUSED = {"steps": [CANARY, {"pause": {}}]}


def pool_of(world, budget, pods="ab"):
    world.replicas = {pod: replica(pod, budget=budget, node=pod) for pod in pods}


def swap_canary(world, rollout):
    pool_of(world, 250)
    world.serve("v1")
    world.build("v2", rollout=rollout)
    turn_unready(world)
    world.change("a", admitted=True, pod_ready=True)
    world.decide()
    assert world.serving == {"a": "v2", "b": "v1"}


def turn_unready(world, meanwhile=lambda: None):
    assert world.steps == [("MakeUnready", "a")]
    world.finish_steps()
    world.change("a", pod_ready=False)
    meanwhile()
    world.decide()
    world.wait(10)
    world.work()


def test_an_unready_pod_finishes_its_switch_when_the_other_pod_is_lost(world):
    swap_canary(world, PAUSED)
    world.command("abort")
    turn_unready(world, meanwhile=lambda: world.replicas.pop("b"))
    assert world.serving["a"] == "v1"


def test_a_draining_replica_is_routed_again_when_the_other_restarts(world):
    pool_of(world, 250)
    world.serve("v1", replicas=2)
    world.build("v2", replicas=2)
    assert world.routes == ["b"]
    world.change("b", incarnation="b/1", pod_ready=False, admitted=False)
    del world.loaded_models["b"]
    world.decide()
    assert world.routes == ["a"]


def test_a_superseded_revision_counts_in_full_until_it_is_unloaded(world):
    pool_of(world, 900)
    world.serve("v1")
    world.size = 400
    world.build("v2", rollout=PAUSED)
    world.work()
    world.apply("v1")
    assert world.decision.reservations.by_pod["a"].peak == 750


def test_a_lower_figure_for_a_new_engine_does_not_shrink_the_old_one(world):
    pool_of(world, 10 * 2**30)
    world.base = stored_base(memory="8Gi")
    world.serve("v1")
    world.edit_base(memory="4Gi", engine={"maxBatchSize": 64})
    while world.decision.jobs:
        world.finish_jobs()
    assert world.steps == [("MakeUnready", "a")]


def test_a_canary_is_judged_while_the_next_replica_waits_for_its_turn(world):
    swap_canary(world, {"steps": [CANARY, {"analysis": {}}]})
    world.others = Reservations(unreadies=True)
    world.call("a", failed=1000)
    world.call("b", 1000)
    assert world.wait(2).reason == "AnalysisFailed"


def test_a_full_pod_that_missed_a_rollout_catches_up_after_the_operator_restarts(world):
    pool_of(world, 300)
    world.serve("v0")
    world.serve("v1")
    world.change("a", problem=Failure(reason="ReplicaUnreachable", message=""), pod_ready=False)
    world.wait(5)
    world.serve("v2")
    world.hold("a", verified=frozenset(), alias_state="unknown", switched_at=None)
    world.change("a", problem=None, pod_ready=True)
    world.decide()
    world.work()
    world.wait(5)
    world.finish()
    assert world.serving == {"a": "v2", "b": "v2"}


def test_aborted_bytes_of_a_followed_source_stay_out_after_the_base_was_lost(world):
    world.serve("v1", interval="60s", rollout=PAUSED)
    world.digests["s3://adapters/v1"] = "new"
    world.wait(60)
    world.work()
    world.command("abort")
    base, world.base = world.base, None
    world.decide()
    world.base = base
    world.decide()
    world.wait(60)
    assert world.work().reason == "Aborted"


def test_no_revision_takes_over_that_a_pod_could_not_come_back_with(world):
    pool_of(world, 700)
    world.serve("v1")
    world.change("a", admitted=False, pod_ready=False)
    world.others, world.size = Reservations({"a": Reservation(450, 450)}), 170
    world.build("v2")
    assert (world.decision.state.reason, world.steps) == ("NoRoom", [])


@pytest.mark.parametrize("name", [f"n{number}" for number in range(12)])
def test_scaling_down_does_not_leave_only_canaries(name):
    world = World(name)
    pool_of(world, None, "abcd")
    world.serve("v1", replicas=4)
    world.build("v2", replicas=4, rollout={"steps": [{"replicas": "50%"}, {"pause": {}}]})
    world.work()
    world.edit(replicas=2)
    world.work()
    assert sorted(world.serving[pod] for pod in world.routes) == ["v1", "v2"]


def test_a_revision_that_fits_only_elsewhere_moves_there_without_downtime(world):
    pool_of(world, 400)
    world.serve("v1", replicas=1)
    (old,) = world.routes
    world.others, world.size = Reservations({old: Reservation(200, 200)}), 200
    world.build("v2", replicas=1)
    world.work()
    world.wait(10)
    world.finish()
    assert list(world.serving.values()) == ["v2"]


def test_a_replica_that_is_being_unloaded_is_not_routed_to_by_a_scale_up(world):
    world.serve("v1", replicas=2)
    world.edit(replicas=1)
    world.wait(10)
    (step,) = world.decision.actions
    world.hold(
        step.pod, switching_to=step.model, alias_state="withdrawing", busy=frozenset({step.model})
    )
    assert world.edit(replicas=2).kind == "progressing"
    assert step.pod not in world.routes


def test_a_promotion_does_not_pass_a_step_that_was_added_with_it(world):
    world.serve("v1")
    world.build("v2", rollout=PAUSED)
    world.work()
    world.adapter.metadata.annotations["triton-lora.dev/promote"] = world.status.target
    assert world.edit(rollout={"steps": [{"analysis": {}}]}).reason == "Analyzing"


def test_no_replica_is_unloaded_while_the_service_cannot_be_written(world):
    world.serve("v1")
    world.service_problem = Failure(reason="ServiceTaken", message="")
    world.edit(replicas=1)
    assert (world.wait(10**5).reason, world.steps) == ("ServiceTaken", [])
