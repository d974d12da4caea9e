"""An adapter that waits for memory is woken whenever a reconcile would get it any further."""

from copy import copy
from itertools import product

import pytest

from tests.decide.capacity.test_placement import GI, with_budget
from tests.decide.world import World
from triton_lora.decide.capacity.waiting import is_over
from triton_lora.decide.observation import Reservation, Reservations

# With a budget of 14 and revisions of 6, these give each kind of room to one copy and to two.
TAKEN = [Reservation(s * GI, p * GI) for s, p in [(0, 0), (0, 9), (5, 5), (5, 9), (9, 9)]]
OTHERS = [
    Reservations({"a": a, "b": b}, unreadies=unreadies)
    for a, b, unreadies in product(TAKEN, TAKEN, (False, True))
]


def against(world, others):
    world = copy(world)
    world.others = others
    world.decide()
    return world


def progress(world):
    status = world.status
    return world.steps, status.placement, status.drains, world.decision.state.reason


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [None, 1, 2])
@pytest.mark.parametrize("story", ["first revision", "update", "restarted pod"])
def test_no_change_that_would_help_goes_unnoticed(story, replicas):
    world = World()
    with_budget(world, 14)
    if story != "first revision":
        world.serve("v1", replicas=replicas)
    world.others = OTHERS[-1]
    if story == "restarted pod":
        del world.loaded_models[min(world.loaded_models)]
    else:
        world.apply("v2", replicas=replicas)
    world.work()

    unnoticed = 0
    for before in OTHERS:
        waiting = against(world, before)
        if not (wait := waiting.decision.reservations.waiting):
            continue
        assert not is_over(wait, {"a", "b"}, before.by_pod.get, before.unreadies)
        # Its own actions cause a reconcile.
        for after in () if waiting.steps else OTHERS:
            if not is_over(wait, {"a", "b"}, after.by_pod.get, after.unreadies):
                unnoticed += 1
                assert progress(against(waiting, after)) == progress(waiting), (before, after)
    assert unnoticed
