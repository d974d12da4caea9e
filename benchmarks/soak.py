"""Swaps revisions in both modes while the operator, sidecars, gateway and store are killed.

    python -m benchmarks.soak [--swaps 10000] [--seed N] [--kills N] [--replicas 4] [--minutes 120]

A swap is one replica changing one adapter's revision, as its HTTP and gRPC clients both see.
No request is retried. An answer is right if it is PEFT's for the revision that was Ready when it
was sent, or for one requested since. The soak fails on a wrong answer, on a failed request unless
its pod was down from a kill, and if an adapter does not get Ready again.
"""

import argparse
import asyncio
import itertools
import math
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers

from benchmarks.changes import changes_on, loads_of
from benchmarks.parts.soak_adapters import Adapter, Swapper, create_adapters
from benchmarks.parts.soak_clients import add_tokenizer, clients_of
from benchmarks.parts.soak_killer import Killer
from benchmarks.parts.soak_tally import MODES, TARGETS, Tally
from tests.e2e.cluster import Cluster
from triton_lora.sandbox.lifecycle import running

# 20 kills of each target in a full run.
_SWAPS_PER_KILL = 500
_PROGRESS_SECONDS = 30
_PROBLEMS_SHOWN = 20


async def soak(cluster: Cluster, adapters: list[Adapter], arguments: argparse.Namespace) -> Tally:
    tally, deadline = Tally(), time.monotonic() + 60 * arguments.minutes
    clients = {each.name: clients_of(cluster, each.name, each.versions, tally) for each in adapters}
    callers = [*itertools.chain(*clients.values())]
    # A thread for everyone, so that a request that hangs holds up no other.
    threads = ThreadPoolExecutor(len(callers) + len(adapters))
    asyncio.get_running_loop().set_default_executor(threads)

    def is_done() -> bool:
        return tally.swaps.total() >= arguments.swaps and all(each.done() for each in killing)

    def is_enough() -> bool:
        return is_done() or bool(tally.stuck) or time.monotonic() > deadline

    async with changes_on(cluster) as changes, asyncio.TaskGroup() as tasks:
        swappers = [Swapper(cluster, changes, each, clients[each.name], tally) for each in adapters]
        killers = [Killer(cluster, changes.kube, tally, each, arguments.seed) for each in TARGETS]
        killing = [tasks.create_task(e.run(arguments.kills, arguments.swaps)) for e in killers]
        swapping = [tasks.create_task(each.run(is_enough)) for each in swappers]
        for caller in callers:
            tasks.create_task(caller.keep_calling(lambda: all(e.done() for e in swapping)))
        while (await asyncio.wait(swapping, timeout=_PROGRESS_SECONDS))[1]:
            swaps, kills, problems = tally.swaps.total(), len(tally.kills), [*tally.problems()]
            print(f"{swaps:,} swaps, {kills} kills, {len(problems)} problems", file=sys.stderr)
        if not (is_done() or tally.stuck):
            tally.stuck.append(f"The soak did not finish in {arguments.minutes:g} minutes.")
        for each in killing:
            each.cancel()
    return tally


def measure(cluster: Cluster, arguments: argparse.Namespace) -> list[str]:
    """Prints the table, and returns the problems."""
    cluster.kubectl("scale", "deployment/triton", f"--replicas={arguments.replicas}")
    add_tokenizer(cluster)
    cluster.hosts(count=arguments.replicas)
    cluster.kubectl.apply(cluster.base())
    adapters = create_adapters(cluster)
    names = {mode: [each.name for each in adapters if each.mode == mode] for mode in MODES}
    before = {mode: loads_of(cluster, names[mode]) for mode in MODES}
    start = time.monotonic()
    tally = asyncio.run(soak(cluster, adapters, arguments))
    minutes = (time.monotonic() - start) / 60
    loads = {mode: loads_of(cluster, names[mode]) - before[mode] for mode in MODES}
    print(tally.table(loads, minutes), flush=True)
    return [*tally.problems()]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--swaps", type=int, default=10_000, help="the fewest swaps")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the kills")
    parser.add_argument("--kills", type=int, help=f"of each target; 1 in {_SWAPS_PER_KILL} swaps")
    # A change costs the API server about the same for any number, so more replicas are faster.
    parser.add_argument("--replicas", type=int, default=4, help="of Triton")
    parser.add_argument("--minutes", type=float, default=120, help="fail if it takes longer")
    arguments = parser.parse_args()
    if arguments.swaps < 1:
        parser.error("--swaps must be at least 1")
    if arguments.kills is None:
        arguments.kills = math.ceil(arguments.swaps / _SWAPS_PER_KILL)
    return arguments


def main() -> None:
    arguments = parse_arguments()
    print(f"The seed is {arguments.seed}.", file=sys.stderr)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name, running(Path(name, "sandbox")) as state:
        if problems := measure(Cluster(state, Path(name)), arguments):
            kept = Path(tempfile.mkdtemp(prefix="triton-lora-soak-"))
            shutil.copytree(state.logs, kept / "logs")
            (kept / "problems.txt").write_text("\n".join(problems) + "\n")
            print(*problems[:_PROBLEMS_SHOWN], sep="\n", file=sys.stderr)
            sys.exit(f"{len(problems):,} problems. They and the sandbox's logs are in {kept}.")


if __name__ == "__main__":
    main()
