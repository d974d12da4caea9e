import asyncio

import pytest

from triton_lora.controller.runtime.shared_reads import SharedReads


class Source:
    """Each read waits for the test to give it an outcome."""

    def __init__(self):
        self.reads, self.begun = SharedReads(), asyncio.Queue()

    def ask(self, key="key"):
        async def read():
            self.begun.put_nowait(outcome := asyncio.Future())
            return await outcome

        return asyncio.create_task(self.reads.read(key, read))


def story(tell):
    def test():
        asyncio.run(asyncio.wait_for(tell(Source()), 10))

    return test


@story
async def test_those_who_ask_during_a_read_share_the_next_one(source):
    early = [source.ask() for _ in range(50)]
    first = await source.begun.get()
    late = [source.ask() for _ in range(50)]
    await asyncio.sleep(0)
    first.set_result("old")
    (await source.begun.get()).set_result("new")
    assert await asyncio.gather(*early, *late) == 50 * ["old"] + 50 * ["new"]
    assert source.begun.empty()


@story
async def test_a_read_that_hangs_holds_up_no_other_key(source):
    hung = source.ask("hung")
    await source.begun.get()
    other = source.ask("other")
    (await source.begun.get()).set_result("answer")
    assert await other == "answer"
    assert not hung.done()


@story
async def test_an_error_is_shared_and_then_forgotten(source):
    askers = [source.ask(), source.ask()]
    failing = await source.begun.get()
    later = source.ask()
    failing.set_exception(TimeoutError())
    for asker in askers:
        with pytest.raises(TimeoutError):
            await asker
    (await source.begun.get()).set_result("answer")
    assert await later == "answer"


@story
async def test_another_reads_when_the_reader_is_cancelled(source):
    reader, other = source.ask(), source.ask()
    await source.begun.get()
    reader.cancel()
    (await source.begun.get()).set_result("answer")
    assert await other == "answer"
