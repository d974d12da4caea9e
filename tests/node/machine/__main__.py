"""Makes a real one-node cluster, runs a command on the node, and removes the cluster."""

import argparse
import compileall
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.node.installation import LOGS, ROOT
from tests.node.machine.enclosure import enclosed, guarded
from tests.node.machine.programs import install_programs
from tests.node.machine.requirements import check_machine
from tests.node.machine.state import NodeState
from triton_lora.errors import TritonLoraError
from triton_lora.sandbox.install import install_toolchain
from triton_lora.sandbox.processes import log_tail


def run_on_a_node(command):
    toolchain, programs = install_toolchain(), install_programs()
    # The Jobs mount the source read-only, and would each compile it again.
    compileall.compile_dir(ROOT / "operator", quiet=1)
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir()
    with tempfile.TemporaryDirectory(prefix="triton-lora-node-") as folder:
        state = NodeState.new(Path(folder), toolchain, programs=programs)
        state.save()
        state.data.mkdir()
        tools = programs.environment() | {"TMPDIR": folder}
        # Nothing else of ours goes in: no key, no proxy and no other cluster's address.
        inside = tools | {"PATH": f"{tools['PATH']}:{toolchain.bin}", "HOME": folder}
        build = [sys.executable, "-m", "tests.node.machine.images", folder]
        boot = [sys.executable, "-m", "tests.node.machine.boot", folder, *command]
        with (
            (LOGS / "images.log").open("w") as log,
            enclosed(
                build, offline=False, cwd=ROOT, env=os.environ | tools, stdout=log, stderr=log
            ) as images,
            enclosed(boot, offline=True, cwd=ROOT, env=inside) as node,
        ):
            if images.wait():
                return announce("AN IMAGE WAS NOT BUILT", log_tail(LOGS / "images.log", 30))
            return node.wait() and announce("THE RUN FAILED", f"The logs are in {LOGS}.")


def announce(title, reason):
    print(f"{'=' * 80}\nREAL NODE: {title}\n{reason}\n{'=' * 80}", file=sys.stderr, flush=True)
    return 1


def main(command):
    try:
        check_machine(Path(tempfile.gettempdir()))
        return run_on_a_node(command) if command else 0
    except TritonLoraError as error:
        return announce("IT CANNOT RUN HERE, SO NO TEST HAS RUN", error)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.node.machine", description=__doc__)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="without one, only check this machine"
    )
    arguments = parser.parse_args()
    sys.exit(guarded(lambda: main(arguments.command)))
