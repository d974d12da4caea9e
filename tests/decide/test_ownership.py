from dataclasses import replace

import pytest

from tests.decide.world import START, replica, stored_base
from triton_lora.api.conditions import Failure
from triton_lora.api.pool import TritonPool
from triton_lora.backends.registry import Defaults
from triton_lora.decide.adapter import decide_adapter
from triton_lora.decide.base import decide_base
from triton_lora.decide.observation import AdapterObservation, BaseObservation, PoolView
from triton_lora.decide.ownership import (
    PoolHoldings,
    holdings_of,
    place_of,
    pod_owner,
    store_rivals,
)
from triton_lora.decide.pool import PoolFacts, decide_pool

LABELS = {"app": "t"}
TAKEN = Failure(reason="StoreTaken", message="It is another pool's.")


def holdings(name, day, uri="s3://models/a", app="t", holds=False, **facts):
    pool = TritonPool.model_validate(
        {
            "metadata": {"name": name, "creationTimestamp": f"2026-01-0{day}T00:00:00Z"},
            "spec": {"selector": {"matchLabels": {"app": app}}, "store": {"uri": uri}},
        }
    )
    return PoolHoldings(pool, store=place_of(pool) if holds else None, **facts)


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
    old, new = holdings("old", 1, **old), holdings("new", 2, **new)
    assert pod_owner("p", LABELS, old, [new]).pool.name == winner
    assert pod_owner("p", LABELS, new, [old]).pool.name == winner


def test_a_pool_that_no_longer_selects_a_pod_gives_it_up():
    asker = holdings("new", 2, lost_pods={"p"})
    assert pod_owner("p", LABELS, asker, [holdings("old", 1, app="x", pods={"p"})]) is asker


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
    assert bool(store_rivals(holdings("new", 2, uri), [holdings("old", 1, holds=True)])) == overlaps


def test_a_store_stays_with_its_holder_and_else_goes_to_the_older_pool():
    old, new, holder = holdings("old", 1), holdings("new", 2), holdings("holder", 3, holds=True)
    assert store_rivals(holder, [old, new]) == []
    assert store_rivals(new, [old, holder]) == [holder, old]
    assert store_rivals(old, [new]) == []


def test_a_pool_that_was_denied_its_store_keeps_no_other_from_it():
    assert (
        store_rivals(holdings("new", 2), [holdings("old", 1, "s3://models", lost_store=True)]) == []
    )


def test_what_a_pool_holds_and_was_denied_is_read_back_from_its_status():
    pool = holdings("p", 1).pool
    facts = PoolFacts({"b": "other"}, place_of(pool))
    decision = decide_pool(PoolView(pool, [replica("a")]), [], Defaults(), START, facts)

    assert (decision.state.kind, decision.state.reason) == ("stalled", "PodTaken")
    assert "Pod b belongs to the TritonPool other." in decision.state.message
    restored = holdings_of(pool.model_copy(update={"status": decision.status}))
    assert (restored.pods, restored.lost_pods, restored.holds_store) == ({"a"}, {"b"}, True)


def test_a_pool_without_its_store_admits_no_replica_and_starts_no_job():
    view = PoolView(holdings("triton", 1).pool, [replica("a", admitted=False)])
    assert decide_pool(view, [], Defaults(), START).admit == ("a",)

    view = replace(view, store_problem=TAKEN)
    pool = decide_pool(view, [], Defaults(), START)
    base = decide_base(BaseObservation(stored_base(), view), START)

    assert (pool.state.kind, pool.state.reason, pool.admit) == ("stalled", "StoreTaken", ())
    assert (base.state.kind, base.state.reason, base.jobs) == ("stalled", "StoreTaken", ())


def test_an_adapter_that_serves_says_why_when_its_pool_loses_the_store(world):
    world.serve("v1")
    pool = PoolView(world.pool, list(world.replicas.values()), store_problem=TAKEN)
    seen = AdapterObservation(world.adapter, world.base, pool, world.loaded_models)
    decision = decide_adapter(seen, world.now)
    assert (decision.state.kind, decision.state.reason) == ("stalled", "StoreTaken")
    assert (decision.actions, len(decision.routes)) == ((), 2)
