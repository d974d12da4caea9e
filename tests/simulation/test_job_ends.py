"""Which Jobs are cancelled, and which are left to end."""

import asyncio

import pytest

from tests.simulation.outcome import endure
from tests.simulation.stories import serve


def cancellations(world):
    return [line for line in world.network.trace if "JobCancelled" in line]


def building(world):
    return [pod for pod in world.jobs.running if "-build-" in pod]


async def wake_until(world, condition):
    def woken():
        labels = {"woken": str(world.api.version)}
        world.api.patch("loraadapters", "support", {"metadata": {"labels": labels}})
        return condition()

    await world.until(woken)


@pytest.mark.parametrize("is_llm", [False, True])
def test_a_job_whose_work_is_seen_before_it_exits_runs_to_its_end(is_llm):
    async def story(world):
        world.jobs.exit_seconds = 20
        world.apply("support")
        await wake_until(world, lambda: world.status("support").get("serving"))
        assert building(world)

    assert cancellations(endure(story, is_llm=is_llm)) == []


def test_a_job_whose_work_is_stored_does_not_try_again():
    async def story(world):
        world.jobs.exit_seconds = 20
        world.apply("support")
        await wake_until(world, lambda: world.status("support").get("serving"))
        world.evict_jobs()
        await asyncio.sleep(3)
        assert any("-build-" in line for line in cancellations(world))

    endure(story)


def test_the_build_of_a_superseded_revision_is_cancelled():
    async def story(world):
        await serve(world)
        world.jobs.exit_seconds = 2
        world.apply("support", source=2)
        await world.until(lambda: building(world))
        world.apply("support", source=1)

    (line,) = cancellations(endure(story))
    assert "-build-" in line
