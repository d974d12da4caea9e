from datetime import timedelta

import pytest

from tests.decide.world import START, replica
from triton_lora.api.conditions import Failure
from triton_lora.decide.deletion import decide_deletion, models_to_unload, pods_to_unload

SILENT = Failure(reason="ReplicaUnreachable", message="It has not answered yet.")


def deleted(world, **spec):
    world.serve("v1", **spec)
    return world.adapter.replace(metadata=world.adapter.metadata.replace(deletion_timestamp=START))


@pytest.mark.parametrize(
    ("policy", "left", "seconds", "reason"),
    [
        ("Delete", [], 0, "Removed"),
        ("Retain", ["a"], 29, None),
        ("Delete", ["a"], 30, "UnloadSkipped"),
        ("Orphan", [], 0, "Orphaned"),
    ],
)
def test_a_silent_pod_delays_a_deletion_for_30_seconds(world, policy, left, seconds, reason):
    adapter = deleted(world, deletionPolicy=policy)
    deletion = decide_deletion(adapter, left, START + timedelta(seconds=seconds))
    assert (deletion and deletion.reason) == reason


def test_only_pods_that_may_hold_it_are_asked(world):
    same, replaced = {"metadata": {"uid": "a"}}, {"metadata": {"uid": "another"}}
    never_read = replica("c", problem=SILENT, pod_ready=False)
    asked = pods_to_unload(deleted(world), {"a": same, "b": replaced}, [never_read, replica("d")])
    assert asked == {"a": "a:8001", "d": "d:8001"}


def test_aliases_go_first_and_no_other_model_is_touched():
    own, loaded = "x--0123456789ab", ["x", "xy--0123456789ab", "x--mine"]
    assert models_to_unload("x", [own, *loaded], False) == ["x", "triton-lora-trial-x", own]
    assert "x" not in models_to_unload("x", [own, *loaded], is_name_foreign=True)
