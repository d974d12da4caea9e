import pytest

from tests.decide.world import replica
from triton_lora.api.conditions import Failure
from triton_lora.decide.observation import Reservation, Reservations
from triton_lora.decide.pool import holds_back

GI = 2**30


def on_nodes(world, **nodes):
    world.replicas = {pod: replica(pod, node=node) for pod, node in nodes.items()}


def with_budget(world, gibibytes):
    """Each revision takes 6Gi."""
    world.size = 4 * GI
    for pod in world.replicas:
        world.change(pod, budget=gibibytes * GI, serves=frozenset({"support"}))


def others(steady, peak=None, pods="ab", **more):
    return Reservations(
        dict.fromkeys(pods, Reservation(steady * GI, (peak or steady) * GI, **more))
    )


def test_replicas_are_spread_over_nodes_and_stay_where_they_are(world):
    on_nodes(world, a="n1", b="n1", c="n1", d="n2")
    world.serve("v1", replicas=2)
    placed = world.status.placement
    assert "d" in placed
    assert list(world.serving) == world.routes == placed
    world.replicas["e"] = replica("e", node="n3")
    world.others = others(9, pods=placed)
    world.serve("v2", replicas=2)
    assert (world.status.placement, world.status.pods) == (placed, "2/2")


@pytest.mark.parametrize(("busy", "free"), ["ab", "ba"])
def test_the_emptier_pod_is_chosen(world, busy, free):
    world.others = others(1, pods=busy)
    world.serve("v1", replicas=1)
    assert world.status.placement == [free]


def moving(world):
    world.serve("v1", replicas=1)
    (old,) = world.routes
    (new,) = set("ab") - {old}
    world.change(old, evacuating=True)
    world.decide()
    assert (world.steps, world.routes) == ([("Stage", new)], [old])
    assert world.work().reason == "Draining"
    assert world.routes == [new]
    return old, new


def test_a_move_loads_first_and_unloads_once_the_requests_have_stopped(world):
    old, new = moving(world)
    for _ in range(5):
        world.wait(9)
        assert world.steps == []
        world.call(old, 1)
    world.wait(10)
    assert world.steps == [("Withdraw", old)]
    world.finish()
    assert not world.loaded_models[old].loaded
    assert [each.pod for each in world.status.replicas] == [new]


def test_a_drain_ends_at_its_limit(world):
    old, _ = moving(world)
    for _ in range(60):
        assert world.steps == []
        world.call(old, 1)
        world.wait(5)
    assert world.steps == [("Withdraw", old)]


def test_a_draining_replica_comes_back_when_its_replacement_is_lost(world):
    old, new = moving(world)
    del world.replicas[new]
    assert world.decide().kind == "ready"
    assert world.routes == [old]


def test_a_pod_that_cannot_load_the_adapter_is_passed_over(world):
    on_nodes(world, a="n", b="n", c="n")
    world.serve("v1", replicas=1)
    world.edit(replicas=2)
    (bad,) = [pod for _, pod in world.steps]
    world.fail_step(bad, "artifact")
    world.finish()
    assert sorted([*world.routes, bad]) == ["a", "b", "c"]


def test_a_silent_pod_keeps_its_route_while_the_kubelet_calls_it_ready(world):
    world.serve("v1", replicas=2)
    world.change("a", problem=Failure(reason="ReplicaUnreachable", message=""))
    world.decide()
    assert world.routes == ["a", "b"]
    world.change("a", pod_ready=False)
    world.decide()
    assert world.routes == ["b"]


def test_more_replicas_than_pods_serve_on_all_and_say_so(world):
    world.apply("v1", replicas=3)
    assert world.work().reason == "NotEnoughReplicas"
    assert (world.routes, world.status.pods) == (["a", "b"], "2/3")


@pytest.mark.parametrize("replicas", [None, 1])
def test_no_room_gives_the_numbers_and_ends_when_there_is_some(world, replicas):
    with_budget(world, 10)
    world.others = others(5)
    world.apply("v1", replicas=replicas)
    state = world.work()
    assert (state.kind, state.reason, world.loaded_models) == ("stalled", "NoRoom", {})
    assert all(figure in state.message for figure in ("needs 6Gi", "of 10Gi", "take 5Gi"))
    assert world.decision.reservations.waiting
    assert not world.decision.reservations.by_pod
    world.others = others(4)
    world.decide()
    world.finish()


def test_the_base_may_say_what_a_revision_takes(world):
    with_budget(world, 10)
    world.serve("v1")
    world.edit_base(memory="1.5Gi")
    assert world.status.replicas[0].memory == 1.5 * GI


def test_a_rollout_waits_for_other_rollouts_and_reserves_nothing_meanwhile(world):
    with_budget(world, 20)
    world.serve("v1")
    world.others = others(6, peak=12, pods="b")
    world.build("v2")
    assert (world.decision.state.reason, world.steps) == ("WaitingForRoom", [])
    assert world.decision.reservations.by_pod == {
        "a": Reservation(6 * GI, 6 * GI),
        "b": Reservation(6 * GI, 6 * GI, short=True),
    }


def test_the_rollback_window_gives_way_to_a_revision_that_needs_the_room(world):
    with_budget(world, 13)
    first, second = world.serve("v1"), world.serve("v2")
    world.wait(5)
    world.build("v3")
    assert {(type(e).__name__, e.model) for e in world.decision.actions} == {("Unload", first)}
    world.finish()
    world.others = others(1, short=True)
    world.wait(5)
    assert {step.model for step in world.decision.actions} == {second}


def test_without_room_for_two_one_placed_replica_at_a_time_drains_and_switches(world):
    with_budget(world, 10)
    world.serve("v1", replicas=2)
    world.build("v2", replicas=2)
    assert (world.routes, world.steps) == (["b"], [])
    world.wait(10)
    seen = []
    while world.steps:
        seen += world.steps
        world.finish_steps()
    assert seen == [("Withdraw", "a"), ("Unload", "a"), ("Stage", "a"), ("Switch", "a")]
    assert (world.routes, world.serving) == (["a"], {"a": "v2", "b": "v1"})
    world.wait(10)
    world.finish()


def test_a_revision_that_fails_on_a_drained_replica_is_replaced_by_the_old_one(world):
    with_budget(world, 10)
    world.serve("v1", replicas=2)
    world.build("v2", replicas=2)
    world.wait(10)
    world.finish_steps()
    world.finish_steps()
    world.fail_step("a", "artifact")
    assert world.work().kind == "stalled"
    assert (world.routes, world.serving) == (["a", "b"], {"a": "v1", "b": "v1"})


def test_an_adapter_on_all_pods_turns_one_pod_unready_to_switch(world):
    with_budget(world, 10)
    world.serve("v1")
    world.build("v2")
    assert world.steps == [("MakeUnready", "a")]
    world.finish_steps()
    world.wait(600)
    assert world.steps == []
    assert holds_back(world.adapter, world.replicas["a"], world.pool_view)
    world.change("a", pod_ready=False)
    world.decide()
    world.wait(10)
    world.work()
    assert world.serving == {"a": "v2", "b": "v1"}
    assert not holds_back(world.adapter, world.replicas["a"], world.pool_view)
    world.change("a", admitted=True, pod_ready=True)
    world.decide()
    assert world.steps == [("MakeUnready", "b")]


def test_only_one_adapter_at_a_time_turns_a_pod_unready(world):
    with_budget(world, 10)
    world.serve("v1")
    world.others = Reservations(unreadies=True)
    world.build("v2")
    assert world.wait(10**6).reason == "WaitingForRoom"
    assert (world.steps, world.status.drains) == ([], [])
    assert world.decision.reservations.waiting


@pytest.mark.parametrize("replicas", [None, 1])
def test_downtime_on_the_only_replica_needs_consent(world, replicas):
    del world.replicas["b"]
    with_budget(world, 10)
    world.serve("v1", replicas=replicas)
    world.build("v2", replicas=replicas)
    assert (world.wait(10**6).reason, world.steps) == ("DowntimeNeeded", [])
    world.edit(rollout={"allowDowntime": True})
    assert world.steps == [("Withdraw", "a")]
    world.finish()
    assert world.replicas["a"].admitted


def test_a_placed_adapter_holds_no_new_pod_back(world):
    with_budget(world, 100)
    world.serve("v1", replicas=1)
    assert not holds_back(world.adapter, replica("c", admitted=False), world.pool_view)
