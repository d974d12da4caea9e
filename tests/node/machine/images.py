"""Makes every image from local files, as archives for containerd. No registry is ever asked.

It runs in an enclosure that has this machine's network, because the Dockerfile calls pip.
"""

import ast
import json
import os
import resource
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

from tests.node.installation import ROOT
from tests.node.machine.state import NodeState
from triton_lora.sandbox.stand_ins.backends import write_backends

TAG = "e2e"
PAUSE, SERVERS, JOBS, OPERATOR, _BASE = (
    f"localhost/{name}" for name in ("pause", "servers", "jobs", "operator", "python-stand-in")
)
_PATH = "/usr/local/bin:/usr/bin:/bin"
_GLIBC = ("c.so.6", "dl.so.2", "m.so.6", "pthread.so.0", "resolv.so.2", "rt.so.1", "util.so.1")
_PIP_SETTINGS = ("index-url", "proxy", "trusted-host", "default-timeout")


def archive_of(state, image):
    """It appears once it is whole."""
    return state.data / f"{Path(image).name}.tar"


def _buildah(*arguments):
    command = ["buildah", "--storage-driver=overlay", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


class _Workshop:
    def __init__(self, state):
        self._state = state
        policy = state.data / "image-policy.json"
        # It refuses every registry.
        local = {"containers-storage": {"": [{"type": "insecureAcceptAnything"}]}}
        policy.write_text(json.dumps({"default": [{"type": "reject"}], "transports": local}))
        self._policy = f"--signature-policy={policy}"

    def assemble(self, image, fill, *settings):
        container = _buildah("from", self._policy, "scratch")
        fill(Path(_buildah("mount", container)), self._state)
        _buildah("config", *settings, container)
        _buildah("commit", self._policy, "--quiet", "--rm", container, f"{image}:{TAG}")

    def build_operator(self):
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        command = ["buildah", "--storage-driver=overlay", "build", self._policy, "--pull-never"]
        # Its default is above what a root without CAP_SYS_RESOURCE may set.
        command += ["--isolation=chroot", f"--ulimit=nofile={files}:{files}"]
        command += [f"--volume={ours}:{theirs}:ro" for theirs, ours in self._pip_files().items()]
        bases = ("PYTHON", "TENSORRT", "TENSORRT_LLM")
        command += [f"--build-arg={name}_IMAGE={_BASE}:{TAG}" for name in bases]
        command += ["--target=operator", f"--tag={OPERATOR}:{TAG}", ROOT]
        subprocess.run(command, check=True)

    def export(self, image):
        archive, name = archive_of(self._state, image), f"{image}:{TAG}"
        partial = archive.with_suffix(".partial")
        _buildah("push", self._policy, "--quiet", name, f"docker-archive:{partial}:{name}")
        partial.rename(archive)

    def _pip_files(self):
        """This machine's index and certificates, for the build only: they get into no layer."""
        listing = subprocess.check_output(
            [sys.executable, "-m", "pip", "config", "list"], text=True
        )
        pairs = (line.split("=", 1) for line in listing.splitlines())
        # Variables are listed first, and win.
        ours = {key.rpartition(".")[2]: ast.literal_eval(text) for key, text in [*pairs][::-1]}
        lines = [f"{name} = {ours[name]}" for name in _PIP_SETTINGS if name in ours]
        config = self._state.data / "pip.conf"
        config.write_text("\n".join(["[global]", "cert = /etc/pip.pem", *lines, ""]))
        certificates = ours.get("cert") or ssl.get_default_verify_paths().cafile
        return {"/etc/pip.conf": config, "/etc/pip.pem": certificates}


def _busybox(root, state):
    (root / "bin").mkdir()
    (found,) = state.programs.debian.glob("**/bin/busybox")
    shutil.copy(found, root / "bin")
    for name in set(subprocess.check_output([found, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")


def _folders(root):
    root.chmod(0o755)
    for name, mode in (("etc", 0o755), ("tmp", 0o1777), ("usr", 0o755)):
        (root / name).mkdir()
        (root / name).chmod(mode)
    # As in the real base, the user 65532 has no name.
    (root / "etc" / "passwd").write_text("root:x:0:0::/tmp:/bin/sh\n")


def _python(root, state):
    """STAND-IN for python:3.12-slim: busybox, this machine's glibc and conda-forge's Python."""
    _folders(root)
    _busybox(root, state)
    libraries = [f"lib/x86_64-linux-gnu/lib{name}" for name in _GLIBC]
    for library in ("lib64/ld-linux-x86-64.so.2", *libraries):
        (root / library).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path("/", library), root / library)
    unused = shutil.ignore_patterns("*.a", "include", "share", "conda-meta")
    shutil.copytree(state.programs.python, root / "usr" / "local", symlinks=True, ignore=unused)
    # Its first line names the folder that it was installed to.
    (root / "usr/local/bin/pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')


def _borrower(root, _):
    """Nothing but room for the mounts of borrowed.py."""
    _folders(root)
    for name in ("bin", "lib", "lib64", "sbin"):
        (root / name).symlink_to(f"usr/{name}")


def _servers(root, state):
    _borrower(root, state)
    write_backends(state.toolchain, root / "opt" / "tritonserver" / "backends")


def main(state):
    # buildah keeps its store, its caches and its locks there.
    for folder in ("/run", "/var/lib"):
        (private := state.data / f"buildah-{Path(folder).name}").mkdir()
        subprocess.run(["mount", "--bind", private, folder], check=True)
    # For each RUN it starts itself anew, without LD_LIBRARY_PATH.
    libraries = "/usr/lib/x86_64-linux-gnu"
    layers = f"--options=lowerdir={libraries}:{state.programs.debian}{libraries}"
    subprocess.run(["mount", "--types=overlay", layers, "overlay", libraries], check=True)
    # Or it leaves a lock in /etc/cni.
    settings = state.data / "containers.conf"
    settings.write_text('[network]\nnetwork_config_dir = "/run/networks"\n')
    os.environ["CONTAINERS_CONF"] = str(settings)
    os.umask(0o022)
    workshop, toolchain = _Workshop(state), state.toolchain
    offline = "--env=AWS_EC2_METADATA_DISABLED=true"
    servers = (
        f"--env=PATH={toolchain.triton}/bin:{toolchain.bin}:{_PATH}",
        f"--env=LD_LIBRARY_PATH={toolchain.prefix}/lib",
    )
    jobs = (f"--env=PATH={sys.prefix}/bin:{_PATH}", "--env=OMP_NUM_THREADS=1", "--user=65532:65532")
    for image, fill, settings in (
        (PAUSE, _busybox, ['--entrypoint=["/bin/sleep", "86400"]']),
        (SERVERS, _servers, [*servers, offline]),
        (JOBS, _borrower, [*jobs, offline]),
    ):
        workshop.assemble(image, fill, *settings)
        workshop.export(image)
    workshop.assemble(_BASE, _python, f"--env=PATH={_PATH}")
    workshop.build_operator()
    workshop.export(OPERATOR)


if __name__ == "__main__":
    main(NodeState.load(Path(sys.argv[1])))
