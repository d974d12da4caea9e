import pytest

from tests.decide.world import POOL, START, replica
from triton_lora.api.adapter import AdapterReplica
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
    world.serve("v1") if served_before else world.apply("v1")
    # With no state, the only report is about the process that ran there before.
    incarnation = "new/1" if state else "new/0"
    report = AdapterReplica(pod="new", incarnation=incarnation, address="", state=state or "Failed")
    status = world.status.model_copy(update={"replicas": [report]})
    new = replica("new", incarnation="new/1", marked=False, pod_ready=False, serves=here)
    pool = PoolView(POOL, [replica("old", serves=elsewhere), new])

    decision = decide_pool(pool, [world.adapter.model_copy(update={"status": status})], START)

    assert decision.admit == (("new",) if admitted else ())
