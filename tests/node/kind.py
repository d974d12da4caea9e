"""Makes a kind cluster with the real images, runs a command in its network, and removes it.

It has not been run: see docs/testing.md.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.node.installation import LOGS, ROOT, ClusterState, Images, Installer
from triton_lora.errors import TritonLoraError
from triton_lora.sandbox.install import install_toolchain
from triton_lora.sandbox.kubectl import Kubectl

_INSIDE = "--inside"
_TRITON = "nvcr.io/nvidia/tritonserver:25.10-py3"
_OURS = {name: f"localhost/triton-lora-{name}:e2e" for name in ("operator", "builder", "minio")}
# The sandbox's own MinIO, so that both clusters have the same.
_MINIO_DOCKERFILE = "FROM python:3.12-slim\nCOPY minio /usr/local/bin/\n"


def _run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, text=True, **options)


def _output(*command):
    return _run(*command, stdout=subprocess.PIPE).stdout.strip()


def _build_images(state):
    for target in ("operator", "builder"):
        flags = (f"--target={target}", "--build-arg=PIP_EXTRA_INDEX_URL", f"--tag={_OURS[target]}")
        _run("docker", "build", *flags, ROOT)
    (context := state.data / "minio-image").mkdir()
    shutil.copy(state.toolchain.bin / "minio", context)
    (context / "Dockerfile").write_text(_MINIO_DOCKERFILE)
    _run("docker", "build", f"--tag={_OURS['minio']}", context)


def _run_on(node, state, command):
    """In the node's network, where Services and pods are in reach, and with the cluster's DNS."""
    dns = Kubectl(state).get("service/kube-dns", "--namespace=kube-system")["spec"]["clusterIP"]
    (resolver := state.data / "resolv.conf").write_text(f"nameserver {dns}\n")
    config = yaml.safe_load(state.kubeconfig.read_text())
    config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{state.ports['api']}"
    state.kubeconfig.write_text(yaml.safe_dump(config))

    pid = _output("docker", "inspect", "--format={{.State.Pid}}", node)
    enter = ["sudo", "nsenter", f"--target={pid}", "--net", "unshare", "--mount"]
    resolve = ["sh", "-c", 'mount --bind "$0" /etc/resolv.conf && exec "$@"', resolver]
    leave_root = ["setpriv", f"--reuid={os.getuid()}", f"--regid={os.getgid()}", "--clear-groups"]
    # Nothing else of ours goes in: no key, no proxy and no other cluster's address.
    variables = ["env", "-i", f"PATH={state.toolchain.bin}:/usr/bin:/bin", f"HOME={state.folder}"]
    inside = [sys.executable, "-m", "tests.node.kind", _INSIDE, state.folder, *command]
    return subprocess.run([*enter, *resolve, *leave_root, *variables, *inside], cwd=ROOT).returncode


def _inside(state, command):
    os.environ.update(state.environment(), E2E_JOB_TEMPLATE="{}")
    installer = Installer(state, Images(triton=_TRITON, **_OURS))
    try:
        installer.start_store()
        installer.install_charts()
        return subprocess.run(command).returncode
    finally:
        installer.describe()


def main(command):
    if missing := [name for name in ("docker", "kind", "sudo") if not shutil.which(name)]:
        return f"NO TEST HAS RUN. These programs are not on PATH: {', '.join(missing)}."
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir()
    name = f"triton-lora-e2e-{os.getpid()}"
    node = f"{name}-control-plane"
    with tempfile.TemporaryDirectory(prefix="triton-lora-kind-") as folder:
        state = ClusterState.new(Path(folder), install_toolchain())
        state.save()
        state.pki.mkdir(parents=True)
        _build_images(state)
        # The user's own kubeconfig is neither read nor written.
        ours = (f"--name={name}", f"--kubeconfig={state.kubeconfig}")
        try:
            _run("kind", "create", "cluster", *ours, "--wait=3m")
            _run("kind", "load", "docker-image", f"--name={name}", *_OURS.values())
            # By the node itself: a copy in Docker would take as many gigabytes again.
            _run("docker", "exec", node, "crictl", "--timeout=1h", "pull", _TRITON)
            return _run_on(node, state, command)
        finally:
            subprocess.run(["kind", "export", "logs", f"--name={name}", LOGS / "node"])
            _run("kind", "delete", "cluster", *ours)


if __name__ == "__main__":
    try:
        if sys.argv[1:2] == [_INSIDE]:
            sys.exit(_inside(ClusterState.load(Path(sys.argv[2])), sys.argv[3:]))
        sys.exit(main(sys.argv[1:]))
    except (TritonLoraError, subprocess.CalledProcessError) as error:
        sys.exit(f"The cluster did not start: {error}")
