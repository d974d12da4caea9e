"""gRPC cancels the calls of a channel that is closed, as when a pod or its pool is deleted."""

import asyncio

import pytest

from triton_lora.controller.runtime.queue import Key, WorkQueue
from triton_lora.triton.client import Triton
from triton_lora.triton.errors import NoAnswer


def test_a_call_that_loses_its_channel_is_unanswered_and_cancels_no_one():
    async def story():
        connections = asyncio.Queue()
        silent = await asyncio.start_server(lambda _, w: connections.put_nowait(w), "127.0.0.1", 0)
        triton = Triton(f"127.0.0.1:{silent.sockets[0].getsockname()[1]}")
        call = asyncio.create_task(triton.request_counts())
        connection = await connections.get()
        await triton.close()
        try:
            with pytest.raises(NoAnswer):
                await call
        finally:
            connection.close()
            silent.close()

    asyncio.run(story())


def test_a_pass_that_ends_in_a_stray_cancellation_is_made_again():
    async def story():
        queue, passes, again = WorkQueue(), [], asyncio.Event()

        async def reconcile(key):
            passes.append(key)
            if len(passes) == 1:
                raise asyncio.CancelledError
            again.set()

        workers = asyncio.create_task(queue.run(reconcile))
        queue.wake(Key("LoraAdapter", "default", "support"))
        await asyncio.wait_for(again.wait(), 10)
        workers.cancel()
        assert len(passes) == 2

    asyncio.run(story())
