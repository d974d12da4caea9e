"""The cost of the merged ONNX model of a further adapter, beside the by-hand route and `cp`.

    python -m benchmarks.patch [--models bert smol unet] [--rounds 3] [--work DIR]

Each route is a whole process on one thread, with a warm page cache. The routes take turns, and a
ratio is the median over rounds, so a busy machine slows both of its sides. The adapter has rank 16
and covers attention only.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.patch_steps import TASKS

ROUTES = {
    "by_hand": "PEFT merge, torch.onnx.export(dynamo=False)",
    "patch": "merged ONNX, patched",
    "build": "the build: the same, and its probes",
    "cp": "cp of the base's data",
}


class Cost(NamedTuple):
    cpu: float
    wall: float
    mebibytes: float


def measure(step: str, folder: Path) -> Cost:
    shutil.rmtree(folder / step, ignore_errors=True)
    (folder / step).mkdir(parents=True)
    if step == "cp":
        command = ["cp", "--reflink=never", str(folder / "export/base.data"), str(folder / step)]
    else:
        call = f"from benchmarks.patch_steps import Path, {step}; {step}(Path({str(folder)!r}))"
        command = [sys.executable, "-c", call]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"{step} failed for {folder.name}:\n{log.read()}")
    return Cost(usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss / 1024)


def report(folder: Path, rounds: int) -> None:
    print(f"\n{folder.name}")
    if not (folder / "export" / "export.json").exists():
        measure("prepare", folder)
        print(f"  the export, once per base: {measure('export', folder).cpu:.0f} CPU s")
    measure("build", folder)  # warms the page cache and the bytecode
    costs = [{route: measure(route, folder) for route in ROUTES} for _ in range(rounds)]
    measure("compare", folder)

    print(f"  {'':45}{'CPU s':>7}{'wall s':>8}{'MiB':>6}{'by hand / this':>16}{'this / cp':>11}")
    for route, title in ROUTES.items():
        cpu, wall, memory = map(median, zip(*(each[route] for each in costs), strict=True))
        saving = median(each["by_hand"].cpu / each[route].cpu for each in costs)
        copies = median(each[route].cpu / each["cp"].cpu for each in costs)
        print(f"  {title:45}{cpu:7.2f}{wall:8.2f}{memory:6.0f}{saving:15.1f}x{copies:10.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, help="keeps bases and exports for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for model in arguments.models:
            report((arguments.work or Path(scratch)).absolute() / model, arguments.rounds)


if __name__ == "__main__":
    main()
