"""A further adapter of a base in both modes, beside a script that serves it by hand.

    python -m benchmarks.by_hand [--models bert smol unet] [--rounds 3]

Each route has two replicas of its own. The script merges with PEFT, exports,
uploads, and loads on both replicas at once. It has the base on its disk and verifies nothing.
The operator runs with its defaults, and as the script does: with a cache volume and loadAllAtOnce.
It also compares the two modes by the bytes that they load, and by the time of a request.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from tritonclient.grpc import InferenceServerClient

from benchmarks.parts.modes import REQUESTS, interleaved
from benchmarks.patch_steps import TASKS, prepare
from benchmarks.timeline import Timeline, serve_first, time_change, variant
from triton_lora.api.model import Json
from triton_lora.sandbox import workloads
from triton_lora.sandbox.lifecycle import running
from triton_lora.sandbox.session import Session, manifest
from triton_lora.sandbox.traffic import GrpcClient
from triton_lora.store.s3 import Bucket

_MODES, _THEIRS, _ADAPTERS = ("Merged", "Runtime"), "manual", 40
_UPDATES = "| Update | Apply to `Ready`, s | Jobs | Loads | The rest | By hand, s | Ratio |"
_BYTES = "| MiB of 40 adapters | Merged | Runtime | Its engine | Each adapter | Ratio |"
_REQUESTS = "| Request | Merged, ms | Runtime, ms | Ratio |"


def start_their_replicas(session: Session) -> None:
    """They read the store themselves, and have an open API."""
    Bucket("models", session.state.s3).write(f"{_THEIRS}/.keep", b"")
    state, store = session.state, f"s3://models/{_THEIRS}"
    # The pool has no adapters. It only makes the pods ready.
    session.kubectl.apply(
        workloads.triton(state, _THEIRS, 2, store), workloads.pool(state, _THEIRS, store)
    )
    session.kubectl("rollout", "status", f"deployment/{_THEIRS}", "--timeout=120s")


def time_by_hand(session: Session, folder: Path) -> float:
    hosts = list(session.ready_replicas(_THEIRS).values())
    arguments = f"Path({str(folder)!r}), {_THEIRS!r}, {hosts!r}"
    call = f"from benchmarks.patch_steps import Path, serve_by_hand; serve_by_hand({arguments})"
    environment = os.environ | session.state.environment()
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", call], env=environment, capture_output=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr.decode())
    for host in hosts:
        with closing(InferenceServerClient(f"{host}:8001")) as triton:
            triton.unload_model(_THEIRS)
    return seconds


def compare(session: Session, folder: Path, rounds: int) -> dict[str, list[str]]:
    """Returns the rows of each table."""
    model = folder.name
    with ProcessPoolExecutor(1) as pool:
        pool.submit(prepare, folder).result()
    source = {"uri": session.upload(folder / "base", f"{model}/base")}
    session.claim(model, folder)
    variants = (variant(folder / "adapter", number) for number in itertools.count(1))
    setups = {
        "defaults": {},
        "as the script": {"loadAllAtOnce": True, "build": {"cacheVolume": {"claimName": model}}},
    }
    modes = _MODES if model in REQUESTS else _MODES[:1]

    def base(setup: str) -> Json:
        spec = {"pool": "triton", "source": source, "task": TASKS[model], **setups[setup]}
        return manifest("BaseModel", model, **spec)

    def time_ours(setup: str) -> dict[tuple[str, str], Timeline]:
        session.kubectl.apply(base(setup))
        uri = session.upload(adapter := next(variants), f"{model}/{adapter.name}")
        return {(mode, setup): time_change(session, mode.lower(), uri) for mode in modes}

    first = session.upload(folder / "adapter", f"{model}/first")
    for mode in modes:
        serve_first(session, base("as the script"), mode.lower(), first, mode=mode)
    runs = [
        (time_ours("defaults") | time_ours("as the script"), time_by_hand(session, folder))
        for _ in range(rounds)
    ]
    tables = {_UPDATES: [], _BYTES: [], _REQUESTS: []}
    for key in sorted(runs[0][0]):
        rows = [(e[key].total, e[key].jobs, e[key].loads, e[key].operator, t) for e, t in runs]
        seconds = " | ".join(f"{median(column):.1f}" for column in zip(*rows, strict=True))
        ratio = median(row[-1] / row[0] for row in rows)
        tables[_UPDATES].append(f"| {model}, {', '.join(key)} | {seconds} | {ratio:.1f}x |")
    if model in REQUESTS:
        tables |= {_BYTES: [bytes_loaded(session, model)], _REQUESTS: requests(session, model)}
    session.kubectl("delete", "lora", "--all")
    return tables


def bytes_loaded(session: Session, model: str) -> str:
    """Adapters of one rank have folders of one size, so one of each mode stands for all."""
    store = Bucket("models", session.state.s3)
    merged, runtime = (
        session.kubectl.get(f"lora/{mode.lower()}")["status"]["history"][0]["builds"][0]
        for mode in _MODES
    )
    upload = f"/{runtime['engine']['upload']}/"
    (key,) = {e.key.partition(upload)[0] for e in store.objects("triton/") if upload in e.key}
    files = json.loads(store.read(f"{key}/manifest.json"))["files"]
    engine = sum(each["size"] for each in files.values())
    whole, shared = _ADAPTERS * merged["size"], engine + _ADAPTERS * runtime["size"]
    sizes = " | ".join(f"{each / 2**20:,.0f}" for each in (whole, shared, engine, runtime["size"]))
    return f"| {model} | {sizes} | {shared / whole:.3f} |"


def requests(session: Session, model: str) -> list[str]:
    rows = []
    with closing(GrpcClient(next(iter(session.ready_replicas().values())))) as client:
        for name, inputs in REQUESTS[model].items():
            merged, runtime = (partial(client.infer, mode.lower(), inputs) for mode in _MODES)
            for right, answer in zip(merged().values(), runtime().values(), strict=True):
                if not np.linalg.norm(answer - right) < 1e-4 * np.linalg.norm(right):
                    sys.exit("the two modes give different answers")
            one, other, ratio = interleaved(merged, runtime, rounds=15)
            rows.append(f"| {model}, {name} | {one:.0f} | {other:.0f} | {ratio:.2f}x |")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(REQUESTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, running(Path(name, "sandbox")) as state:
        start_their_replicas(Session(state))
        found = [compare(Session(state), Path(name, e), arguments.rounds) for e in arguments.models]
    for heading in (_UPDATES, _BYTES, _REQUESTS):
        rule = "|---" * (heading.count("|") - 1) + "|"
        print(heading, rule, *(row for tables in found for row in tables[heading]), "", sep="\n")


if __name__ == "__main__":
    main()
