import asyncio
from contextlib import suppress
from unittest.mock import Mock

import pytest

from tests.simulation.stand_ins.clock import VirtualLoop
from triton_lora.controller.runtime.cache import Cache

WRITTEN = {"metadata": {"resourceVersion": "2"}}


@pytest.mark.parametrize(
    ("before_the_answer", "after_it", "seconds", "is_trusted"),
    [
        ([], [], 0, True),
        (["1", "2"], [], 0, True),
        ([], ["1", "2"], 0, True),
        (["2", "3"], [], 0, False),
        ([], ["2", "3"], 0, False),
        ([], ["2", None], 0, False),
        ([], ["2"], 299, True),
        ([], ["2"], 301, False),
    ],
)
def test_a_copy_stands_until_the_watch_tells_of_another_version(
    before_the_answer, after_it, seconds, is_trusted
):
    cache = Cache()

    async def write():
        for version in before_the_answer:
            cache.note_event("key", version, list)
        return WRITTEN

    async def story():
        await cache.record("key", write())
        for version in after_it:
            cache.note_event("key", version, list)
        await asyncio.sleep(seconds)
        return cache.current("key")

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        assert runner.run(story()) == (WRITTEN if is_trusted else None)


@pytest.mark.parametrize(
    ("before", "trusted"), [("nothing", "1"), ("a write", "2"), ("a read", None)]
)
def test_a_listing_never_takes_the_place_of_what_a_call_has_told(before, trusted):
    cache = Cache()

    async def story():
        if before == "a write":
            await cache.record("key", asyncio.sleep(0, WRITTEN))
        if before == "a read":
            cache.invalidate("key")
        cache.note_listed("key", {"metadata": {"resourceVersion": "1"}})
        first = cache.current("key")
        cache.note_event("key", "3", list)
        return first and first["metadata"]["resourceVersion"], cache.current("key")

    assert asyncio.run(story()) == (trusted, None)


@pytest.mark.parametrize(
    ("versions", "fails", "is_foreign"),
    [(["2"], False, False), (["2", "3"], False, True), ([None], False, True), (["2"], True, True)],
)
def test_an_event_that_overtakes_the_answer_of_our_write_is_judged_by_that_answer(
    versions, fails, is_foreign
):
    cache, on_foreign = Cache(), Mock()

    async def write():
        for version in versions:
            cache.note_event("key", version, on_foreign)
        if fails:
            raise TimeoutError
        return WRITTEN

    with suppress(TimeoutError):
        asyncio.run(cache.record("key", write()))
    assert on_foreign.called == is_foreign


def test_the_late_event_of_our_previous_write_does_not_outdate_the_next():
    cache, on_foreign, later = Cache(), Mock(), {"metadata": {"resourceVersion": "3"}}

    async def story():
        for written in (WRITTEN, later):
            await cache.record("key", asyncio.sleep(0, written))
        cache.note_event("key", "2", on_foreign)
        return cache.current("key")

    assert asyncio.run(story()) == later
    assert not on_foreign.called
