import asyncio
import json
import logging

import aiohttp

from triton_lora.controller.runtime.health import Health, serve_endpoints
from triton_lora.controller.runtime.logs import JsonFormatter
from triton_lora.controller.runtime.queue import Key, WorkQueue

KEY = Key("LoraAdapter", "default", "a")
AN_HOUR = 3600


class Clock:
    time = 0

    def __call__(self):
        return self.time


def test_liveness_fails_for_a_pass_that_never_ends_and_not_for_an_idle_queue():
    async def story():
        clock, started, released = Clock(), asyncio.Event(), asyncio.Event()
        health = Health(clock)
        queue = WorkQueue(health)

        async def reconcile(key):
            started.set()
            await released.wait()

        runner = await serve_endpoints("127.0.0.1", 0, health, started.is_set)
        workers = asyncio.create_task(queue.run(reconcile))
        async with aiohttp.ClientSession("http://{}:{}".format(*runner.addresses[0])) as client:

            async def probe(path):
                async with client.get(path) as answer:
                    return answer.status, await answer.text()

            assert (await probe("/readyz"))[0] == 503
            queue.wake(KEY)
            await started.wait()
            assert await probe("/healthz") == await probe("/readyz") == (200, "ok")
            clock.time += AN_HOUR
            assert await probe("/healthz") == (
                500,
                "The reconcile of LoraAdapter default/a is stuck.",
            )
            released.set()
            clock.time += AN_HOUR
            assert await probe("/healthz") == (200, "ok")
        workers.cancel()
        await runner.cleanup()

    asyncio.run(story())


def test_a_log_entry_is_one_line_with_its_objects_key():
    error = ValueError("bad")
    arguments = (KEY, 'two\n"lines"')
    record = logging.LogRecord(
        "x", logging.ERROR, "", 0, "%s: %s", arguments, (ValueError, error, None)
    )

    (line,) = JsonFormatter().format(record).splitlines()

    entry = json.loads(line)
    assert entry.pop("time").endswith("Z")
    assert entry == KEY._asdict() | {
        "level": "error",
        "logger": "x",
        "message": 'LoraAdapter default/a: two\n"lines"',
        "exception": "ValueError: bad",
    }
