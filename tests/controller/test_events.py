import asyncio
from collections import Counter
from types import SimpleNamespace

from triton_lora.controller import status as events


def test_a_flood_of_good_news_is_cut_off_and_crowds_out_no_warning(monkeypatch):
    posted, clock = Counter(), SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(events, "time", clock)
    resource = SimpleNamespace(name="a", namespace="default", reference={})

    async def create(kind, namespace, event):
        posted[event["type"]] += 1

    async def story():
        sender = events.Events(SimpleNamespace(create=create))
        for seconds in (0, 2):
            clock.monotonic = lambda now=seconds: now
            for _ in range(2 * events.BURST):
                sender.post(resource, "Verified", "", "Normal")
            sender.post(resource, "LoadFailed", "", "Warning")
        await asyncio.sleep(0)

    asyncio.run(story())
    assert posted == {"Normal": events.BURST + 2 * events.PER_SECOND, "Warning": 2}
