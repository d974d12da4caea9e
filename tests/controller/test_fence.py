import signal
import subprocess
import sys

import pytest

LEADER = """
import os, signal, sys, threading
from triton_lora.controller.runtime import fence

fence.step_down_from_pid_1()
timer = fence.Fence()
timer.kill_at(fence.now() + 600)
threading.Thread(target=threading.Event().wait).start()
"""
AS_PID_1 = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]


def run(script, *prefix):
    command = [*prefix, sys.executable, "-c", LEADER + script]
    return subprocess.run(command, timeout=60, capture_output=True, text=True)


@pytest.fixture
def as_pid_1():
    if subprocess.run([*AS_PID_1, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    return AS_PID_1


def test_a_frozen_leader_is_killed_without_ever_thawing():
    done = run("timer.kill_at(fence.now() + 0.2); os.kill(os.getpid(), signal.SIGSTOP); print(1)")

    assert (done.returncode, done.stdout) == (-signal.SIGKILL, "")


def test_a_term_that_is_over_when_its_answer_arrives_allows_nothing():
    done = run("timer.kill_at(fence.now() - 1); threading.Event().wait(30); os._exit(0)")

    assert done.returncode == -signal.SIGKILL


def test_a_containers_first_process_is_fenced_too(as_pid_1):
    done = run("timer.kill_at(fence.now() + 0.1); threading.Event().wait()", *as_pid_1)

    assert done.returncode == 128 + signal.SIGKILL


def test_the_first_process_passes_a_stop_on(as_pid_1):
    done = run(
        "signal.signal(signal.SIGTERM, lambda *_: os._exit(7))\n"
        "while True: os.kill(1, signal.SIGTERM); threading.Event().wait(0.05)",
        *as_pid_1,
    )

    assert done.returncode == 7
