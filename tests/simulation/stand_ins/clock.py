"""Virtual time: an event loop that jumps to its next timer, and threads that take turns on it."""

import asyncio
import sys
import time
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

START = datetime(2030, 1, 1, tzinfo=UTC)


class VirtualLoop(asyncio.BaseEventLoop):
    """It has no sockets, so nothing that runs on it can reach a network."""

    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector = SimpleNamespace(select=self._skip)

    def time(self):
        return self._now

    def run_in_executor(self, executor, function, *arguments):
        # Whoever waits for a thread can be cancelled. The thread cannot.
        return asyncio.shield(start(in_thread(function, *arguments)))

    def _skip(self, seconds):
        assert seconds is not None, "everything waits, and nothing is due"
        self._now += seconds

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def seconds():
    return asyncio.get_running_loop().time()


def now():
    return START + timedelta(seconds=seconds())


def stamp():
    return f"{now():%Y-%m-%dT%H:%M:%SZ}"


def start(work, context=None):
    """A task whose error nobody may be left to hear."""
    task = asyncio.get_running_loop().create_task(work, context=context)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


async def in_thread(function, *arguments):
    """Runs blocking code. All else goes on whenever that calls `block_on`."""
    thread = greenlet(lambda: function(*arguments))
    thread.gr_context = copy_context()
    value = thread.switch()
    while not thread.dead:
        try:
            resume, result = thread.switch, await value
        except BaseException as error:
            resume, result = thread.throw, error
        value = resume(result)
    return value


def block_on(awaitable):
    return getcurrent().parent.switch(awaitable)


_OPERATOR = tuple(
    f"triton_lora.{each}."
    for each in ("controller", "kube", "store", "triton", "sidecar", "serving")
)


class _Datetime(datetime):
    @classmethod
    def now(cls, tz=None):
        return now().astimezone(tz)


def use_virtual_time(patch):
    """In the operator alone, so that pytest and hypothesis keep the real time."""
    clock = SimpleNamespace(
        monotonic=seconds, perf_counter=seconds, time=lambda: START.timestamp() + seconds()
    )
    for name, module in list(sys.modules.items()):
        if name.startswith(_OPERATOR):
            if vars(module).get("datetime") is datetime:
                patch.setattr(module, "datetime", _Datetime)
            if vars(module).get("time") is time:
                patch.setattr(module, "time", clock)
