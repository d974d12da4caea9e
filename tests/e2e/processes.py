"""The processes behind a sandbox's pods."""

from contextlib import suppress

import psutil


def supervisor_of(state):
    return psutil.Process(int((state.folder / "supervisor.pid").read_text()))


def process_of(state, pod, container=None):
    """None until it runs. The default is the pod's first container."""
    folder = str(
        state.data / "pods" / pod["metadata"]["uid"] / (f".{container}" if container else "")
    )
    for process in supervisor_of(state).children():
        with suppress(psutil.Error):
            if process.cwd() == folder:
                return process
    return None
