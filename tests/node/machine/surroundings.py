"""Turns fresh namespaces into what a kubelet expects of a machine."""

import os
import socket
import subprocess
from pathlib import Path

from tests.node.machine.enclosure import CGROUPS, hierarchies
from tests.node.machine.state import NODE
from triton_lora.sandbox.control_plane import SERVICE_RANGE

BRIDGE = "pods"
# The kubelet insists on these. They hold for the whole kernel, so it is shown files in their place.
_KERNEL_SETTINGS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}


def prepare(state):
    if os.getppid() != 1 or Path("/proc/net/route").read_text().splitlines()[1:]:
        raise SystemExit("This would change the machine itself. Run `make e2e`.")
    socket.sethostname(NODE)
    _mount_own_cgroups()
    _mount_own_folders(state)
    _protect_the_kernel(state)
    # The kubelet needs shared mounts. They were made private first, so none is shared with outside.
    _run("mount", "--make-rshared", "/")
    _make_network(state)


def _run(*command):
    subprocess.run(command, check=True)


def _mount_own_cgroups():
    """In a cgroup namespace, a new mount shows the enclosure's cgroup as the root."""
    _run("mount", "--types=sysfs", "--read-only", "sysfs", "/sys")
    _run("mount", "--types=tmpfs", "--options=mode=755", "tmpfs", CGROUPS)
    for controllers, folder, _ in hierarchies():
        folder.mkdir()
        if controllers:
            options = f"none,{controllers}" if controllers.startswith("name=") else controllers
            _run("mount", "--types=cgroup", f"--options={options}", "cgroup", folder)
        else:
            _run("mount", "--types=cgroup2", "cgroup2", folder)


def _mount_own_folders(state):
    _cover(state, "/etc/resolv.conf", f"nameserver {state.host}\n")
    _cover(state, "/etc/hosts", f"127.0.0.1 localhost\n{state.host} {NODE}\n")
    _run("mount", "--types=tmpfs", "tmpfs", "/run")
    for source, target in ((state.data / "lib", "/var/lib"), (state.logs / "node", "/var/log")):
        source.mkdir()
        _run("mount", "--bind", source, target)


def _protect_the_kernel(state):
    """Only the network's settings, which are the namespace's own, stay writable."""
    for folder in ("/proc/sys", "/proc/sys/net"):
        _run("mount", "--bind", folder, folder)
    _run("mount", "--options=remount,bind,ro", "/proc/sys")
    for name, value in _KERNEL_SETTINGS.items():
        _cover(state, f"/proc/sys/{name}", f"{value}\n")


def _cover(state, path, text):
    substitute = state.data / f"in-place-of-{Path(path).name}"
    substitute.write_text(text)
    _run("mount", "--bind", substitute, path)


def _make_network(state):
    # A bridge with no address of its own takes that of a pod's link, and changes it as pods go.
    _run("ip", "link", "add", BRIDGE, "address", "02:00:0a:f4:00:01", "type", "bridge")
    _run("ip", "address", "add", f"{state.host}/24", "dev", BRIDGE)
    for link in ("lo", BRIDGE):
        _run("ip", "link", "set", link, "up")
    # There is no default route, and connect() looks for a route before kube-proxy's rules apply.
    _run("ip", "route", "add", SERVICE_RANGE, "dev", BRIDGE)
    for setting in ("ipv4/ip_forward", "bridge/bridge-nf-call-iptables"):
        Path("/proc/sys/net", setting).write_text("1")
