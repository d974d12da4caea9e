"""Starts the sandbox's processes so that none can outlive it.

All of them share one session. Run as a program, this is the janitor: it waits for the supervisor
to end, in whatever way, and then kills what is left of that session.
"""

import asyncio
import ctypes
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


async def start_process(
    command: Sequence[str | Path], environment: Mapping[str, str], log: Path, folder: Path
) -> asyncio.subprocess.Process:
    with log.open("ab") as output:
        return await asyncio.create_subprocess_exec(
            *command,
            env=environment,
            cwd=folder,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
            # The kernel kills it with its parent, in case the janitor is killed too.
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )


def session_members(session: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == session and pid != os.getpid():
                members.append(psutil.Process(pid))
                if members[-1].status() == psutil.STATUS_ZOMBIE:
                    members.pop()
    return members


def kill_session(session: int, shared_memory_prefix: str) -> None:
    while members := session_members(session):
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    remove_shared_memory(shared_memory_prefix)


def end_own_session(shared_memory_prefix: str) -> NoReturn:
    # Adopt the orphans and collect them: in a container, process 1 may never do so.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    kill_session(os.getpid(), shared_memory_prefix)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    # Threads may still wait on what was just killed, and there is nothing left to save.
    os._exit(0)


def remove_shared_memory(prefix: str) -> None:
    """Deletes the regions that a killed Triton's python backend leaves behind."""
    for region in Path("/dev/shm").glob(f"{prefix}*"):
        region.unlink(missing_ok=True)


def log_tail(log: Path, lines: int = 15) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-lines:]) if log.exists() else ""


if __name__ == "__main__":
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_IGN)
    sys.stdin.read()
    kill_session(os.getsid(0), sys.argv[1])
