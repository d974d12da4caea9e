"""Tasks that run beside each other on an event loop."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, ParamSpec, TypeVar

log = logging.getLogger(__name__)

# The event loop holds tasks only weakly.
_running: set[asyncio.Task[None]] = set()
P = ParamSpec("P")
T = TypeVar("T")


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[None]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("A background task failed", exc_info=error)


async def cancel_all() -> None:
    """Cancels every task, also those that the others start as they end."""
    while _running:
        for task in _running:
            task.cancel()
        await asyncio.wait(set(_running))


async def together(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs all at once. The first error cancels the others, and is raised as it is."""
    coroutines = list(works)
    if len(coroutines) == 1:
        return [await coroutines[0]]
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def to_the_end(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs a call in a thread. If cancelled, it still waits, since a thread cannot be stopped."""
    thread = asyncio.ensure_future(asyncio.to_thread(call, *args, **kwargs))
    try:
        return await asyncio.shield(thread)
    except asyncio.CancelledError:
        await asyncio.gather(thread, return_exceptions=True)
        raise
