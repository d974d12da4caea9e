from dataclasses import replace

import pytest

from tests.decide.world import START, replica, stored_base
from triton_lora.api.conditions import Failure
from triton_lora.api.pool import TritonPool
from triton_lora.decide.adapter import decide_adapter
from triton_lora.decide.base import decide_base
from triton_lora.decide.observation import AdapterObservation, BaseObservation, Defaults, PoolView
from triton_lora.decide.pool import Standing, decide_pool
from triton_lora.decide.tenancy import Tenant, place_of, pod_owner, store_rivals, tenant_of

LABELS = {"app": "t"}
TAKEN = Failure(reason="StoreTaken", message="It is another pool's.")


def tenant(name, day, uri="s3://models/a", app="t", holds=False, **standing):
    pool = TritonPool.model_validate(
        {
            "metadata": {"name": name, "creationTimestamp": f"2026-01-0{day}T00:00:00Z"},
            "spec": {"selector": {"matchLabels": {"app": app}}, "store": {"uri": uri}},
        }
    )
    return Tenant(pool, store=place_of(pool) if holds else None, **standing)


@pytest.mark.parametrize(
    ("old", "new", "winner"),
    [
        ({}, {}, "old"),
        ({}, {"pods": {"p"}}, "new"),
        ({}, {"pods": {"p"}, "lost_pods": {"q"}}, "new"),
        ({"pods": {"p"}}, {"pods": {"p"}}, "old"),
        ({"lost_pods": {"q"}}, {}, "new"),
        ({"lost_store": True}, {}, "new"),
        ({"lost_pods": {"q"}}, {"lost_pods": {"r"}}, "old"),
    ],
)
def test_both_pools_agree_on_a_pods_owner(old, new, winner):
    old, new = tenant("old", 1, **old), tenant("new", 2, **new)
    assert pod_owner("p", LABELS, old, [new]).pool.name == winner
    assert pod_owner("p", LABELS, new, [old]).pool.name == winner


def test_a_pool_that_no_longer_selects_a_pod_gives_it_up():
    asker = tenant("new", 2, lost_pods={"p"})
    assert pod_owner("p", LABELS, asker, [tenant("old", 1, app="x", pods={"p"})]) is asker


@pytest.mark.parametrize(
    ("uri", "overlaps"),
    [
        ("s3://models/a/", True),
        ("s3://models/a/b", True),
        ("s3://models", True),
        ("s3://models/ab", False),
        ("s3://others/a", False),
    ],
)
def test_prefixes_overlap_by_whole_segments(uri, overlaps):
    assert bool(store_rivals(tenant("new", 2, uri), [tenant("old", 1, holds=True)])) == overlaps


def test_a_store_stays_with_its_holder_and_else_goes_to_the_older_pool():
    old, new, holder = tenant("old", 1), tenant("new", 2), tenant("holder", 3, holds=True)
    assert store_rivals(holder, [old, new]) == []
    assert store_rivals(new, [old, holder]) == [holder, old]
    assert store_rivals(old, [new]) == []


def test_a_pool_that_was_denied_its_store_keeps_no_other_from_it():
    assert store_rivals(tenant("new", 2), [tenant("old", 1, "s3://models", lost_store=True)]) == []


def test_what_a_pool_holds_and_was_denied_is_read_back_from_its_status():
    pool = tenant("p", 1).pool
    standing = Standing({"b": "other"}, place_of(pool))
    decision = decide_pool(PoolView(pool, [replica("a")]), [], Defaults(), START, standing)

    assert (decision.state.kind, decision.state.reason) == ("stalled", "PodTaken")
    assert "Pod b belongs to the TritonPool other." in decision.state.message
    restored = tenant_of(pool.model_copy(update={"status": decision.status}))
    assert (restored.pods, restored.lost_pods, restored.holds_store) == ({"a"}, {"b"}, True)


def test_a_pool_without_its_store_admits_no_replica_and_starts_no_job():
    view = PoolView(tenant("triton", 1).pool, [replica("a", marked=False)])
    assert decide_pool(view, [], Defaults(), START).admit == ("a",)

    view = replace(view, store_problem=TAKEN)
    pool = decide_pool(view, [], Defaults(), START)
    base = decide_base(BaseObservation(stored_base(), view), START)

    assert (pool.state.kind, pool.state.reason, pool.admit) == ("stalled", "StoreTaken", ())
    assert (base.state.kind, base.state.reason, base.jobs) == ("stalled", "StoreTaken", ())


def test_an_adapter_that_serves_says_why_when_its_pool_loses_the_store(world):
    world.serve("v1")
    pool = PoolView(world.pool, list(world.replicas.values()), store_problem=TAKEN)
    seen = AdapterObservation(world.adapter, world.base, pool, world.holdings)
    decision = decide_adapter(seen, world.now)
    assert (decision.state.kind, decision.state.reason) == ("stalled", "StoreTaken")
    assert (decision.steps, len(decision.routes)) == ((), 2)
