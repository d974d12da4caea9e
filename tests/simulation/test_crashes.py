"""A mishap at a side effect of each story. The soak leaves none out."""

import random
from typing import get_args

import pytest

from tests.simulation.stand_ins.network import Mishap, Trap
from tests.simulation.stories import STORIES
from tests.soak import SOAK

# Prime, so that the share that is taken goes round all mishaps.
_SHARES = 23
_MOST_CASES = 8


def traps_of(story):
    effects = story.run().network.effects
    return [Trap(number, each) for number in range(len(effects)) for each in get_args(Mishap)]


def spring(story, traps):
    assert traps
    for trap in traps:
        trace = story.run(trap).network.trace
        assert any(f"! {trap.mishap}" in line for line in trace), f"{trap} was never reached"


@pytest.mark.timeout(600 * SOAK)
@pytest.mark.parametrize("name", STORIES)
def test_the_story_ends_well_whichever_side_effect_goes_wrong(name):
    traps = traps_of(STORIES[name])
    if SOAK == 1:
        traps = traps[len(name) :: _SHARES]
        traps = sorted(random.sample(traps, min(len(traps), _MOST_CASES)))
    spring(STORIES[name], traps)
