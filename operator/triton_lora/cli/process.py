"""How a command's process starts and ends."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def trim_start_and_exit() -> None:
    """Speeds up Python's start and exit, which can take as long as a command's own work."""
    # pydantic would read the metadata of every installed package, in search of plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # The matrices are too small for threads, and OpenBLAS's idle threads spin on every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make many objects and little garbage, and on the way out none needs collecting.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


@contextmanager
def cleaning_up_when_terminated(status: int = 128 + signal.SIGTERM) -> Iterator[None]:
    """Turns SIGTERM into an exit, so that `finally` blocks remove large temporary files."""
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(status))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
