"""The life of an adapter, in parts. Each has a calm `given` and a `when` that faults hit."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.simulation.invariants import is_ready
from tests.simulation.outcome import endure


@dataclass(frozen=True)
class Story:
    given: tuple[dict, ...]
    """Specs of the adapter `support`, each of which becomes Ready in turn."""
    when: Callable
    setup: dict = field(default_factory=dict)

    def run(self, trap=None, seed=0):
        async def tell(world):
            for changes in self.given:
                await serve(world, **changes)
            world.network.set_trap(trap)
            await self.when(world)

        return endure(tell, seed=seed, **{"pods": 2} | self.setup)


async def serve(world, name="support", **changes):
    world.apply(name, **changes)
    await world.until(lambda: is_ready(world.api.get("loraadapters", name)), 300)
    await world.until(lambda: all(each.is_ready for each in world.live_pods))


def applying(**changes):
    async def when(world):
        world.apply("support", **changes)

    return when


async def abort_a_canary(world):
    await stop_a_canary(world)
    await asyncio.sleep(10)
    world.apply("support", source=1)


async def evacuate(world):
    (name,) = world.status("support")["placement"]
    world.evacuate(next(each for each in world.pods if each.name == name))


async def replace_a_pod(world):
    world.replace_pod(world.pods[0])


def unattended(when):
    """Soon after `when`, the operator stops, one Triton restarts and the other pod is replaced."""

    async def then(world):
        await when(world)
        await asyncio.sleep(15)
        world.stop_operator(60)
        world.crash_triton(world.pods[0])
        world.replace_pod(world.pods[1])

    return then


async def nothing(world):
    pass


async def stop_a_canary(world):
    world.apply("support", source=2, has_canary=True)
    await world.until(lambda: world.status("support").get("progress", {}).get("passed"))
    world.command("support", "abort")


async def leave_garbage(world):
    """A revision that fails is in no history, so its files go while another serves."""
    world.apply("support", source="wrong")
    await world.until(lambda: "failure" in world.status("support"))
    world.apply("support", source=1)


async def delete(world):
    world.delete("support")


async def delete_without_the_store(world):
    """The store comes back with an outdated record once the operator has stopped."""
    world.begin("store down", 20)
    world.delete("support")


_ONE, _TWO, _SIDECARS = {"source": 1}, {"source": 2}, {"sidecars": True}
STORIES = {
    "create": Story((), applying(source=1)),
    "update": Story((_ONE,), applying(source=2)),
    "update-without-room": Story((_ONE,), applying(source=2), {"room": 1}),
    "update-at-runtime": Story((_ONE,), applying(source=2), {"is_llm": True}),
    "rollback": Story((_ONE, _TWO), applying(source=1)),
    "rollback-of-a-canary": Story((_ONE,), abort_a_canary),
    "re-placement": Story(({"replicas": 1},), evacuate),
    "re-placement-of-a-pod": Story((_ONE,), replace_a_pod),
    "clean-up": Story((_ONE,), leave_garbage),
    "delete": Story((_ONE, _TWO), delete),
    "delete-at-runtime": Story((_ONE,), delete, {"is_llm": True}),
    "update-without-room-with-sidecars": Story(
        (_ONE,), applying(source=2), _SIDECARS | {"room": 1}
    ),
    "filling": Story((_ONE,), unattended(nothing), {"is_llm": True}),
    "filling-after-an-abort": Story((_ONE,), unattended(stop_a_canary), _SIDECARS),
    "filling-after-a-rollback": Story((_ONE, _TWO), unattended(applying(source=1)), _SIDECARS),
    "filling-after-a-deletion": Story((_ONE,), unattended(delete), _SIDECARS),
    "filling-after-an-outage": Story((_ONE,), unattended(delete_without_the_store), _SIDECARS),
}
