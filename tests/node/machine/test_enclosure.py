"""Whatever ends a run, nothing of it stays and nothing else is touched. These need root."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.node.installation import ROOT
from tests.node.machine.enclosure import CGROUPS

RUN = """
import sys
from tests.node.machine.enclosure import enclosed, guarded

def work():
    with enclosed(["sh", "-ec", sys.argv[1]], offline=True) as process:
        return process.wait()

sys.exit(guarded(work))
"""
# As containerd does: a mount, a cgroup and a process that has left its parent and its session.
LITTER = """
mount -t tmpfs tmpfs {folder}/mounted
mount -t cgroup -o pids cgroup {folder}/cgroup
mkdir -p {folder}/cgroup/pods/one
(setsid sh -c 'echo 0 >{folder}/cgroup/pods/one/cgroup.procs; exec sleep 300' &)
until grep -q . {folder}/cgroup/pods/one/cgroup.procs; do :; done
cat /proc/net/route >{folder}/routes
echo littered
cat {folder}/go
exit 7
"""


@pytest.mark.parametrize(
    ("stop", "code"),
    [(None, 7), (signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)],
    ids=["failure", "Ctrl-C", "SIGTERM", "SIGKILL"],
)
def test_nothing_is_left(tmp_path, stop, code):
    for name in ("mounted", "cgroup"):
        (tmp_path / name).mkdir()
    os.mkfifo(tmp_path / "go")
    command = [sys.executable, "-c", RUN, LITTER.format(folder=tmp_path)]

    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander,
        subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, process_group=0) as run,
    ):
        assert run.stdout.readline() == b"littered\n"
        processes = psutil.Process(run.pid).children(recursive=True)
        cgroups = [*CGROUPS.glob(f"**/triton-lora-{processes[0].pid}-*")]
        assert "sleep" in [each.name() for each in processes]
        assert any((each / "pods" / "one").is_dir() for each in cgroups)
        if stop:
            os.killpg(run.pid, stop)
        else:
            (tmp_path / "go").write_text("")
        assert run.wait() == code
        # The pipe closes once the guard, which outlives a SIGKILL, has cleaned up.
        run.stdout.read()
        assert bystander.poll() is None

    assert [each for each in processes[1:] if each.is_running()] == []
    assert [each for each in cgroups if each.exists()] == []
    assert str(tmp_path) not in Path("/proc/mounts").read_text()
    assert (tmp_path / "routes").read_text().splitlines()[1:] == []
