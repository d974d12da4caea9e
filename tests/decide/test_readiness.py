import pytest

from tests.decide.world import POOL, START, replica
from triton_lora.api.adapter import AdapterReplica
from triton_lora.backends.registry import Defaults
from triton_lora.decide.observation import PoolView
from triton_lora.decide.pool import decide_pool

NAME, NOTHING = frozenset({"support"}), frozenset()


@pytest.mark.parametrize(
    ("served_before", "elsewhere", "state", "here", "admitted"),
    [
        (False, NOTHING, "Loading", NOTHING, True),
        (False, NAME, "Loading", NOTHING, False),
        (True, NAME, "Loading", NOTHING, False),
        (True, NAME, "Loading", NAME, False),
        (True, NAME, "Serving", NOTHING, False),
        (True, NAME, "Serving", NAME, True),
        (True, NAME, "Failed", NOTHING, False),
        (True, NAME, "AwaitingBuild", NOTHING, False),
        (True, NOTHING, "Loading", NOTHING, False),
        (True, NOTHING, None, NOTHING, False),
        (True, NOTHING, "Failed", NOTHING, True),
        (True, NOTHING, "AwaitingBuild", NOTHING, True),
    ],
)
def test_when_a_new_replica_is_let_in(world, served_before, elsewhere, state, here, admitted):
    world.serve("v1") if served_before else world.build("v1")
    # With no state, the only report is about the process that ran there before.
    incarnation = "new/1" if state else "new/0"
    report = {"incarnation": incarnation, "state": state or "Failed"}
    assert is_admitted(world, elsewhere, here, revision=world.status.serving, **report) == admitted


@pytest.mark.parametrize(("elsewhere", "admitted"), [(NAME, False), (NOTHING, True)])
def test_a_replica_with_a_superseded_revision_waits_while_others_serve(world, elsewhere, admitted):
    world.serve("v1")
    first = world.status.serving
    world.serve("v2")
    report = {"incarnation": "new/1", "state": "Serving", "revision": first}
    assert is_admitted(world, elsewhere, NAME, **report) == admitted


def test_an_adapter_that_never_served_holds_no_replica_back(world):
    world.hold("a", alias_state="foreign")
    world.build("v1")
    assert world.decision.state.reason == "NameTaken"
    assert is_admitted(world, NAME, NAME, incarnation="new/1", state="Failed")


def is_admitted(world, elsewhere, here, **report):
    reports = [AdapterReplica(pod="new", address="", **report)]
    status = world.status.model_copy(update={"replicas": reports})
    new = replica("new", incarnation="new/1", admitted=False, pod_ready=False, serves=here)
    pool = PoolView(POOL, [replica("old", serves=elsewhere), new])
    decision = decide_pool(
        pool, [world.adapter.model_copy(update={"status": status})], Defaults(), START
    )
    return decision.admit == ("new",)
