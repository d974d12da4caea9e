"""Orders of events that random histories reach only now and then."""

import asyncio

from tests.simulation.outcome import endure
from tests.simulation.stories import serve


def front_of(pod):
    return pod.triton.models["support"].target


def test_a_revision_that_was_unloaded_is_probed_before_its_front_comes_back():
    async def story(world):
        await serve(world)
        world.unload(world.pods[0], front_of(world.pods[0]))

    endure(story, is_llm=True)


def test_a_first_revision_that_is_superseded_during_its_switch_serves_everywhere():
    async def story(world):
        await world.until(lambda: all(each.is_ready for each in world.pods))
        world.apply("support")
        while not any("support" in each.triton.models for each in world.pods):
            await asyncio.sleep(0.001)
        world.apply("support", source="failing")
        world.add_pod()

    world = endure(story)
    assert len({front_of(each) for each in world.pods}) == 1


def test_a_replica_that_slept_through_a_deletion_is_emptied_before_its_room_is_used():
    async def story(world):
        await serve(world)
        world.freeze(world.pods[0], 70)
        world.delete("support")
        world.apply("next")

    world = endure(story, room=1)
    assert any("UnloadSkipped" in line for line in world.network.trace)


def test_a_deletion_unloads_a_superseded_revision_that_was_still_loading():
    async def story(world):
        await serve(world)
        world.begin("loads stuck", 25)
        for source in (2, 3):
            world.apply("support", source=source)
            await asyncio.sleep(7)
        world.delete("support")

    for seed in range(3):
        endure(story, seed=seed)
