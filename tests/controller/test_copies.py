import asyncio

import pytest

from tests.simulation.clock import VirtualLoop
from triton_lora.controller.copies import Copies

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
        ([], ["2"], 61, False),
    ],
)
def test_a_copy_stands_until_the_watch_tells_of_another_version(
    before_the_answer, after_it, seconds, is_trusted
):
    copies = Copies()

    async def write():
        for version in before_the_answer:
            copies.is_news("key", version)
        return WRITTEN

    async def story():
        await copies.noting("key", write())
        for version in after_it:
            copies.is_news("key", version)
        await asyncio.sleep(seconds)
        return copies.current("key")

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        assert runner.run(story()) == (WRITTEN if is_trusted else None)
