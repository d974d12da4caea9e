"""The engine model's adapter slots, under random requests, failures and cancellations."""

import asyncio
import random
from contextlib import suppress

import pytest

from triton_lora.backends.vllm.version.slots import Slots


class Cache:
    """STAND-IN for vLLM's cache of adapters. It takes a few turns of the event loop."""

    def __init__(self, count):
        self.count, self.held, self.ids = count, {}, set()
        self.slots = Slots(count, self._add, self._remove)

    async def _add(self, number, folder):
        assert number not in self.ids
        assert len(self.held) < self.count
        self.ids.add(number)
        self.held[number] = folder
        await turns()
        if folder.name == "bad":
            raise ValueError("It does not load.")

    async def _remove(self, number):
        await turns()
        self.held.pop(number, None)


async def turns():
    for _ in range(random.randrange(4)):
        await asyncio.sleep(0)


@pytest.mark.parametrize("seed", range(30))
def test_a_request_always_has_its_own_adapter_and_none_waits_for_ever(tmp_path, seed):
    random.seed(seed)
    cache, folders = Cache(2), [tmp_path / name for name in ("a", "b", "c", "d", "bad")]

    async def request(folder):
        with suppress(ValueError):
            async with cache.slots.using(folder) as number:
                assert folder.name != "bad"
                for _ in range(3):
                    assert cache.held.get(number) == folder
                    await turns()

    async def story():
        tasks = []
        for _ in range(200):
            tasks.append(asyncio.create_task(request(random.choice(folders))))
            await turns()
            if random.random() < 0.3:
                random.choice([each for each in tasks if not each.done()][:3] or tasks).cancel()
            if random.random() < 0.05:
                await cache.slots.retire()
        await asyncio.wait(tasks)
        assert [e.exception() for e in tasks if not e.cancelled() and e.exception()] == []
        for folder in folders[:2]:
            await request(folder)
        folders[0].mkdir()
        await cache.slots.retire()
        assert list(cache.held.values()) == [folders[0]]

    asyncio.run(story())
