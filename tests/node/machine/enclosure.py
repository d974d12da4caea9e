"""Runs a command so that no process, mount, link or cgroup of it outlives the run.

The kernel ends the first three along with process 1 of the namespaces. Cgroups are ours to remove.
"""

import ctypes
import os
import secrets
import signal
import subprocess
import sys
import time
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
NAMESPACES = ("--mount", "--pid", "--uts", "--ipc", "--cgroup", "--fork", "--kill-child")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REMOVAL_SECONDS = 60
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def hierarchies():
    """(controllers, where they are mounted, this process's cgroup in them)."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        yield controllers, CGROUPS / (controllers.removeprefix("name=") or "unified"), path


def guarded(work):
    """The exit code of `work`, whose `finally` blocks run even if this process is killed."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    if child := os.fork():
        _on_stop(lambda *_: os.kill(child, signal.SIGTERM))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def stop(*_):
        # No Ctrl-C may cut a clean-up short, not even one that a library's thread has received.
        if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS):
            raise KeyboardInterrupt

    code = 1
    try:
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        # To collect an enclosure's process 1, which outlasts unshare by a moment.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        _on_stop(stop)
        code = work()
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(code)


@contextmanager
def enclosed(command, *, offline, **options):
    """Yields the process. `offline` gives it a network of its own, with no link to any other."""
    name = f"triton-lora-{os.getpid()}-{secrets.token_hex(4)}"
    # Below our own, so that the limits that hold for us hold for it.
    parents = [mount / path.lstrip("/") for _, mount, path in hierarchies() if mount.is_dir()]
    cgroups = [parent / name for parent in parents]

    def join():
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for cgroup in cgroups:
            (cgroup / "cgroup.procs").write_text("0")

    clean_up = ExitStack()
    try:
        for cgroup in cgroups:
            clean_up.callback(_remove_cgroup, cgroup)
            _make_cgroup(cgroup)
        unshare = ["unshare", *NAMESPACES, "--mount-proc", "--propagation=private"]
        unshare += ["--net"] if offline else []
        process = subprocess.Popen(
            [*unshare, sys.executable, "-m", __spec__.name, *command],
            stdin=subprocess.DEVNULL,
            preexec_fn=join,
            **options,
        )
        clean_up.callback(_end, process)
        yield process
    finally:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        clean_up.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _on_stop(handler):
    for each in _STOP_SIGNALS:
        signal.signal(each, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


def _end(unshare):
    if unshare.poll() is None:
        init = psutil.Process(unshare.pid).children()
        unshare.kill()
        unshare.wait()
        psutil.wait_procs(init, _REMOVAL_SECONDS)


def _make_cgroup(cgroup):
    cgroup.mkdir()
    # A new cpuset has no processor and no memory, and so takes no process.
    for setting in ("cpuset.cpus", "cpuset.mems"):
        if (cgroup.parent / setting).exists() and (cgroup / setting).exists():
            (cgroup / setting).write_text((cgroup.parent / setting).read_text())


def _remove_cgroup(cgroup):
    deadline = time.monotonic() + _REMOVAL_SECONDS
    while cgroup.exists():
        try:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(folder)
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _be_init(command):
    """Collects the orphans, such as containerd's shims, until the command ends."""
    child = os.posix_spawnp(command[0], command, os.environ)
    while (ended := os.wait())[0] != child:
        pass
    sys.exit(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    _be_init(sys.argv[1:])
