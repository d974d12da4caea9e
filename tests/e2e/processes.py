"""The processes behind a sandbox's pods."""

from contextlib import suppress

import psutil


def supervisor_of(state):
    return psutil.Process(int((state.folder / "supervisor.pid").read_text()))


def process_of(state, pod):
    """None until it runs."""
    folder = str(state.data / "pods" / pod["metadata"]["uid"])
    for process in supervisor_of(state).children():
        with suppress(psutil.Error):
            if process.cwd() == folder:
                return process
    return None
