"""What a machine must offer before it can be a node."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.node.installation import ROOT
from tests.node.machine.enclosure import CGROUPS, NAMESPACES
from triton_lora.errors import Refusal
from triton_lora.sandbox.install import cache_folder, check_system

REPLACED_FOLDERS = ("/run", "/var/lib", "/var/log")
"""Inside the node these start empty, so that nothing is written to the machine's own."""
_PROGRAMS = ("apt-get", "dpkg-deb", "mount", "unshare")


def check_machine(scratch):
    check_system()
    if os.geteuid():
        _refuse("A kubelet needs root, and this user is not root. Run it with sudo, in a VM.")
    if not (CGROUPS / "memory").is_dir():
        _refuse(
            f"The node needs cgroup v1, and {CGROUPS} has no memory hierarchy. "
            "Use a VM that was booted with systemd.unified_cgroup_hierarchy=0."
        )
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        _refuse(f"These programs are not on PATH: {', '.join(missing)}. Use Debian 12.")
    for needed in (ROOT, Path(sys.prefix), Path(sys.base_prefix), cache_folder(), scratch):
        for folder in filter(needed.resolve().is_relative_to, REPLACED_FOLDERS):
            _refuse(f"The node has its own {folder}, which would hide {needed}. Move that.")
    trial = subprocess.run(["unshare", *NAMESPACES, "true"], capture_output=True, text=True)
    if trial.returncode or not os.access(CGROUPS / "memory", os.W_OK):
        _refuse(
            "Root may not make namespaces and cgroups here, as in an unprivileged container. "
            f"Use a VM. {trial.stderr}".strip()
        )


def _refuse(message):
    raise Refusal("UnsupportedSystem", message)
