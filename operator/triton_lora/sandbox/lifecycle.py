"""Starts and stops a sandbox from outside."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from rich.console import Console

from triton_lora.errors import Outage, Refusal
from triton_lora.sandbox.install import install_control_plane, install_toolchain, install_vllm
from triton_lora.sandbox.processes import kill_session, log_tail
from triton_lora.sandbox.state import STATE_FILE, SandboxState

DETACH = "detach"
LOCK_FILE = "supervisor.pid"
_STOP_SECONDS = 5


@contextmanager
def running(
    folder: Path, gpus: Sequence[str] = (), kubernetes: str | None = None, vllm: bool = False
) -> Iterator[SandboxState]:
    """Starts a sandbox that ends with this block, or with this process."""
    with _started(folder.resolve(), gpus, kubernetes, vllm) as (state, _):
        yield state


def start_detached(folder: Path, gpus: Sequence[str] = (), vllm: bool = False) -> SandboxState:
    folder = folder.resolve()
    if _session(folder) and (folder / "env").exists():
        state = SandboxState.load(folder)
        if (not gpus or list(gpus) == state.gpus) and (state.vllm or not vllm):
            return state
    with _started(folder, gpus, vllm=vllm) as (state, supervisor):
        assert supervisor.stdin
        supervisor.stdin.write(DETACH)
        supervisor.stdin.close()
        return state


def stop(folder: Path) -> bool:
    """Stops the sandbox and deletes its data. Returns whether one was running."""
    if not (folder / STATE_FILE).exists():
        return False
    state = SandboxState.load(folder)
    # The folder may have been moved or copied since the start.
    state.folder = folder
    if session := _session(folder):
        _end(session, state)
    state.env_file.unlink(missing_ok=True)
    shutil.rmtree(state.data, ignore_errors=True)
    return session is not None


@contextmanager
def _started(
    folder: Path, gpus: Sequence[str], kubernetes: str | None = None, vllm: bool = False
) -> Iterator[tuple[SandboxState, "subprocess.Popen[str]"]]:
    state = _prepare(folder, gpus, kubernetes, vllm)
    with (state.logs / "supervisor.log").open("w") as log:
        supervisor = subprocess.Popen(
            [sys.executable, "-m", "triton_lora.sandbox.supervisor", folder],
            cwd=folder,
            env=os.environ | state.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        )
    assert supervisor.stdin
    try:
        _follow_start(state, supervisor)
        yield state, supervisor
    finally:
        if not supervisor.stdin.closed:
            _end(supervisor.pid, state)
            supervisor.communicate()
            stop(folder)


def _end(session: int, state: SandboxState) -> None:
    with suppress(psutil.Error):
        supervisor = psutil.Process(session)
        supervisor.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        while supervisor.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.05)
    kill_session(session, state.shared_memory_prefix)


def _prepare(folder: Path, gpus: Sequence[str], kubernetes: str | None, vllm: bool) -> SandboxState:
    if _session(folder):
        raise Refusal("SandboxRunning", f"A sandbox already runs in {folder}.")
    is_sandbox = (folder / STATE_FILE).exists()
    if not is_sandbox and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise Refusal("FolderInUse", f"{folder} holds other files: name an empty or a new folder.")
    state = SandboxState.create(folder, install_toolchain(), gpus)
    if kubernetes:
        state.control_plane = install_control_plane(kubernetes)
    if vllm:
        state.vllm = install_vllm(state.toolchain)
    stop(folder)
    shutil.rmtree(state.logs, ignore_errors=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        state.save()
    except OSError as error:
        raise Refusal("FolderInUse", f"Cannot write to {folder}: {error.strerror}.") from error
    state.data.mkdir(mode=0o700)
    state.logs.mkdir(mode=0o700)
    (folder / LOCK_FILE).touch()
    return state


def _follow_start(state: SandboxState, supervisor: "subprocess.Popen[str]") -> None:
    console, problem = Console(stderr=True, highlight=False), None
    with console.status("Starting the sandbox") as spinner:
        for news in map(json.loads, supervisor.stdout or ()):
            if news.get("ready"):
                return
            problem = news.get("error")
            if stage := news.get("stage"):
                (spinner.update if console.is_terminal else console.print)(stage)
    problem = problem or log_tail(state.logs / "supervisor.log")
    raise Outage("SandboxFailed", f"The sandbox did not start: {problem}\nSee {state.logs}.")


def _session(folder: Path) -> int | None:
    """Returns the supervisor's process id if it holds the lock. An id alone may be reused."""
    if not (folder / LOCK_FILE).exists():
        return None
    with (folder / LOCK_FILE).open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(lock.read() or 0) or None
    return None
