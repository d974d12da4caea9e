"""The node's programs, in the user's cache.

Debian's packages are unpacked and not installed, so no service starts and no Docker is replaced.
"""

import fcntl
import hashlib
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from triton_lora.errors import Outage
from triton_lora.sandbox.install import cache_folder, install_from_conda_forge

_DEBIAN = (
    *("buildah", "busybox-static", "conntrack", "containerd", "containernetworking-plugins"),
    *("iproute2", "iptables", "runc"),
)
_CONDA = {"dns": ("coredns=1.8.4",), "python": ("python=3.12", "pip", "libstdcxx")}


@dataclass(frozen=True)
class Programs:
    root: Path

    @property
    def debian(self):
        return self.root / "debian"

    @property
    def coredns(self):
        return self.root / "dns" / "bin" / "coredns"

    @property
    def python(self):
        """A prefix with the Python of the Dockerfile's default base."""
        return self.root / "python"

    def environment(self):
        folders = ("usr/sbin", "usr/bin", "sbin", "bin")
        path = [root / folder for root in (self.debian, Path("/")) for folder in folders]
        libraries = [self.debian / each / "x86_64-linux-gnu" for each in ("usr/lib", "lib")]
        return {
            "PATH": ":".join(map(str, path)),
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            "XTABLES_LIBDIR": str(libraries[0] / "xtables"),
        }


def install_programs():
    pins = hashlib.sha256(repr((_DEBIAN, _CONDA)).encode()).hexdigest()[:10]
    programs = Programs(cache_folder() / f"node-{pins}")
    with (cache_folder() / "node.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (complete := programs.root / "complete").exists():
            print(f"Installing the node's programs into {programs.root} (once)", file=sys.stderr)
            shutil.rmtree(programs.root, ignore_errors=True)
            _unpack_debian(programs.debian)
            for name, packages in _CONDA.items():
                install_from_conda_forge(packages, programs.root / name)
            complete.touch()
    return programs


def _unpack_debian(folder):
    """The packages, and those that they need and this machine lacks."""
    apt = folder / "apt"
    for part in ("archives", "lists"):
        (apt / part / "partial").mkdir(parents=True)
    command = ["apt-get", "-qq", "-o", f"Dir::Cache={apt}", "-o", f"Dir::State::Lists={apt}/lists"]
    # It changes nothing that is installed, so it need not wait for another apt.
    command += ["-o", "Debug::NoLocking=true"]
    _run(*command, "update")
    _run(*command, "install", "--download-only", "--reinstall", "--no-install-recommends", *_DEBIAN)
    for package in (apt / "archives").glob("*.deb"):
        _run("dpkg-deb", "--extract", package, folder)
    shutil.rmtree(apt)
    # The package leaves these links to its installation script.
    for family in ("iptables", "ip6tables"):
        for suffix in ("", "-save", "-restore"):
            (folder / "usr" / "sbin" / f"{family}{suffix}").symlink_to("xtables-nft-multi")


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Outage("InstallFailed", f"Cannot get Debian's packages: {done.stderr.strip()}")
