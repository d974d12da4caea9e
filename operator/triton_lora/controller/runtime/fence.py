"""Has the kernel end this process when its term as the leader is over.

Neither Triton nor the store can refuse a former leader. A check in our own code would come too late
for a thread that is copying, for a blocked event loop, and for a process that thaws after a freeze.
"""

import ctypes
import os
import signal
import time
from contextlib import suppress

_ABSOLUTE = 1


def now() -> float:
    """Returns a monotonic time that also runs while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class _SignalEvent(ctypes.Structure):
    """`struct sigevent`, of 64 bytes. The zeros ask for a plain signal."""

    _fields_ = (("value", ctypes.c_void_p), ("signal", ctypes.c_int), ("rest", ctypes.c_int * 13))


class Fence:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("librt.so.1", use_errno=True)
        self._timer = ctypes.c_void_p()
        event = ctypes.byref(_SignalEvent(signal=signal.SIGKILL))
        _check(self._library.timer_create(time.CLOCK_BOOTTIME, event, ctypes.byref(self._timer)))

    def kill_at(self, deadline: float) -> None:
        """Replaces the last deadline."""
        once = (ctypes.c_long * 4)(0, 0, int(deadline), int(deadline % 1 * 1e9))
        _check(self._library.timer_settime(self._timer, _ABSOLUTE, once, None))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def step_down_from_pid_1() -> None:
    """Forks if this is a container's first process, for which a timer's SIGKILL is ignored."""
    if os.getpid() != 1 or not (child := os.fork()):
        return

    def forward(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(child, number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, forward)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(code if code >= 0 else 128 - code)
