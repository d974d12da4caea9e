import json
import os
import platform
import signal
import socket
import ssl
import subprocess
import sys
from functools import partial
from ipaddress import ip_address

import psutil
import pytest
import urllib3

from tests.e2e.cluster import eventually
from triton_lora.errors import Refusal
from triton_lora.sandbox.install import check_system
from triton_lora.sandbox.processes import session_members
from triton_lora.sandbox.session import Session
from triton_lora.sandbox.state import SandboxState

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "triton_lora", "sandbox"]


def sandbox(verb, folder):
    return subprocess.run([*COMMAND, verb, "--dir", folder], capture_output=True, text=True)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "a folder"
    sandbox("down", tmp_path / "a folder")


def supervisor_of(folder):
    return int((folder / "supervisor.pid").read_text())


def all_end(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return eventually(lambda: not any(map(alive, processes)), 20)


def test_up_gives_a_private_cluster_and_a_crash_leaves_nothing(folder):
    assert sandbox("up", folder).returncode == 0
    script = '. "$0/env" && kubectl get deployment/triton -o json'
    shown = subprocess.run(["sh", "-c", script, folder], capture_output=True, check=True)
    assert json.loads(shown.stdout)["status"]["readyReplicas"] == 2

    script = '. "$0/env" && echo "$TRITON_API_KEY" "$ORT_DISABLE_TELEMETRY"'
    bare = {"PATH": os.environ["PATH"]}
    key, silent = subprocess.check_output(["sh", "-c", script, folder], env=bare, text=True).split()
    assert silent == "1"
    host, *_ = Session(SandboxState.load(folder)).ready_replicas().values()
    index = partial(urllib3.request, "POST", f"http://{host}:8000/v2/repository/index")
    assert (index().status, index(headers={"admin-key": key}).status) == (403, 200)

    supervisor, state = psutil.Process(supervisor_of(folder)), SandboxState.load(folder)
    processes = supervisor.children(recursive=True)
    names = {process.name() for process in processes}
    assert {"etcd", "kube-apiserver", "kube-scheduler", "minio", "tritonserver"} <= names
    for triton in (each.environ() for each in processes if each.name() == "tritonserver"):
        assert state.s3_secret not in triton.values()
        assert triton["ORT_DISABLE_TELEMETRY"] == "1"
    listening = {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in (supervisor, *processes)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert all(ip_address(address).is_loopback for address in listening)
    tls = ssl.create_default_context(cafile=state.pki / "ca.crt")
    plain = socket.create_connection((state.host, state.ports["etcd"]), 5)
    with tls.wrap_socket(plain, server_hostname=state.host) as etcd, pytest.raises(ssl.SSLError):
        etcd.recv(1)

    assert sandbox("up", folder).returncode == 0
    assert supervisor_of(folder) == supervisor.pid

    supervisor.kill()
    assert all_end(processes)
    assert not [name for name in os.listdir("/dev/shm") if state.shared_memory_prefix in name]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL, "down"])
def test_a_start_that_is_cut_short_leaves_nothing(folder, ending):
    with subprocess.Popen(
        [*COMMAND, "up", "--dir", folder],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job hands down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as up:
        assert any("chart" in line for line in up.stderr)
        processes = session_members(supervisor_of(folder))
        assert "kube-apiserver" in {process.name() for process in processes}
        sandbox("down", folder) if ending == "down" else up.send_signal(ending)
        assert "Traceback" not in up.stderr.read()
    assert up.returncode != 0
    assert all_end(processes)


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "data").mkdir()
    assert "holds other files" in sandbox("up", tmp_path).stderr
    assert sandbox("down", tmp_path).returncode == 0
    assert (tmp_path / "data").exists()


@pytest.mark.parametrize(("verb", "content"), [("up", ""), ("down", ""), ("down", '{"a": 1}')])
def test_a_folder_with_an_unreadable_state_is_left_alone(tmp_path, verb, content):
    (tmp_path / "data").mkdir()
    (tmp_path / "sandbox.json").write_text(content)

    done = sandbox(verb, tmp_path)

    assert done.returncode == 1
    assert done.stderr.startswith(f"error: Cannot read {tmp_path}/sandbox.json")
    assert (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("system", "machine", "libc"),
    [
        ("Darwin", "arm64", ("", "")),
        ("Linux", "aarch64", ("glibc", "2.39")),
        ("Linux", "x86_64", ("glibc", "2.31")),
    ],
)
def test_an_unsupported_system_is_told_what_to_do(monkeypatch, system, machine, libc):
    for name, value in (("system", system), ("machine", machine), ("libc_ver", libc)):
        monkeypatch.setattr(platform, name, lambda value=value: value)
    with pytest.raises(Refusal, match=f"This is {system} on {machine}.*docker run"):
        check_system()
