"""How a command's process starts and ends."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def trim_start_and_exit() -> None:
    """For a process whose work can be as short as Python's own start."""
    # pydantic would read the metadata of every installed package, in search of plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # The products are too small to share out, and OpenBLAS's idle threads spin on every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make many objects and little garbage, and on the way out none needs collecting.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


@contextmanager
def cleaning_up_when_terminated(status: int = 128 + signal.SIGTERM) -> Iterator[None]:
    """By default SIGTERM runs no `finally`, and would leave gigabytes in a hidden folder."""
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(status))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
