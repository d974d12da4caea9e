"""Settings for a process whose work can be as short as Python's own start."""

import atexit
import gc
import os


def trim_start_and_exit() -> None:
    # pydantic would read the metadata of every installed package, in search of plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # The products are too small to share out, and OpenBLAS's idle threads spin on every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make many objects and little garbage, and on the way out none needs collecting.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
