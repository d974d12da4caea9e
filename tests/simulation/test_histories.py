"""Specs and faults in any order, and each story under each lasting fault."""

from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.internal.conjecture import providers

from tests.simulation.histories import SPELLS, histories, live_through
from tests.simulation.stories import STORIES
from tests.soak import SOAK


@pytest.fixture(autouse=True)
def same_histories_every_time(monkeypatch):
    """Hypothesis would mix in the constants of whichever modules other tests have imported."""
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    providers.CONSTANTS_CACHE.cache.clear()


@pytest.mark.slow
@pytest.mark.timeout(600 * SOAK)
@settings(
    max_examples=25 * SOAK,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    # One run takes a second, and the trace tells more than a smaller history would.
    phases=[Phase.generate],
)
@given(histories())
def test_any_history_ends_as_a_fresh_apply_does(history):
    live_through(*history)


@pytest.mark.parametrize("spell", SPELLS)
def test_the_stories_end_well_during(spell):
    names = list(STORIES)
    chosen = names if SOAK > 1 else sorted({"update", names[SPELLS.index(spell) % len(names)]})
    for story in map(STORIES.get, chosen):

        async def when(world, story=story):
            world.begin(spell, 40)
            await story.when(world)

        replace(story, when=when).run()
