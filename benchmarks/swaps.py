"""Counts the requests that switches lose: the operator's, and two ways of switching by hand.

    python -m benchmarks.swaps [--switches 1000] [--requests 100000] [--by-hand 20] [--timed 20]

A switch is one replica changing one adapter's revision, as its HTTP and gRPC clients both see. So
a change of a spec is two switches. Four tiny adapters change at once. Two keep their old revision
loaded. The other two unload it first, so each of their switches includes a load.
No request is retried. An answer is right if it is PEFT's for the revision that was Ready when it
was sent, or for one requested since. The benchmark fails if the operator loses a request.
"""

import argparse
import asyncio
import itertools
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks import swaps_latency
from benchmarks.changes import Changes, await_unload, changes_on, introduce, loads_of
from benchmarks.parts import swaps_by_hand
from benchmarks.parts.swaps_tally import HEADER, Tally
from benchmarks.s3_reader import use_s3_reader
from tests.e2e.cluster import Cluster, Version
from triton_lora.sandbox.lifecycle import running

_KEEP, _UNLOAD = "1h", "0s"
_WINDOWS = {"kept-a": _KEEP, "kept-b": _KEEP, "unloaded-a": _UNLOAD, "unloaded-b": _UNLOAD}


async def switch(
    cluster: Cluster, versions: list[Version], switches: int, requests: int
) -> list[Tally]:
    hosts = cluster.hosts()

    def is_enough() -> bool:
        return (
            sum(e.switches for e in tallies) >= switches
            and sum(e.sent for e in tallies) >= requests
        )

    async def keep_changing(changes: Changes, name: str, tally: Tally) -> None:
        for version in itertools.takewhile(lambda _: not is_enough(), itertools.cycle(versions)):
            if _WINDOWS[name] == _UNLOAD:
                await asyncio.to_thread(await_unload, cluster, hosts, name)
            span = await changes.serve(name, version)
            await asyncio.to_thread(tally.confirm, version, span, len(hosts))

    with ExitStack() as senders:
        tallies = [Tally(senders.enter_context(cluster.traffic(e, *versions))) for e in _WINDOWS]
        async with changes_on(cluster) as changes, asyncio.TaskGroup() as tasks:
            for name, tally in zip(_WINDOWS, tallies, strict=True):
                tasks.create_task(keep_changing(changes, name, tally))
    return tallies


def count(cluster: Cluster, versions: list[Version], arguments: argparse.Namespace) -> int:
    """Returns the requests that the operator lost."""
    introduce(cluster, _WINDOWS, versions, "bert")
    loads, start = loads_of(cluster, _WINDOWS), time.monotonic()
    tallies = asyncio.run(switch(cluster, versions, arguments.switches, arguments.requests))
    seconds, loads = time.monotonic() - start, loads_of(cluster, _WINDOWS) - loads
    print(HEADER, Tally.row(f"The operator, {loads} of them with a load", tallies), sep="\n")
    for title, tally in swaps_by_hand.compare(cluster, versions, arguments.by_hand):
        print(Tally.row(title, [tally]), flush=True)
    print(f"\nThe operator's switches took {seconds:.0f} s.\n")
    for failure in itertools.islice((f for e in tallies for f in e.traffic.failures), 10):
        print(failure, file=sys.stderr)
    cluster.kubectl("delete", "lora", *_WINDOWS)
    return sum(each.failed + each.wrong for each in tallies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--switches", type=int, default=1000, help="0 measures only the latency")
    parser.add_argument("--requests", type=int, default=100_000, help="the fewest requests to send")
    parser.add_argument("--by-hand", type=int, default=20, help="switches of each other method")
    parser.add_argument("--timed", type=int, default=20, help="switches for each row of latencies")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, running(Path(name, "sandbox")) as state:
        cluster = Cluster(state, Path(name))
        use_s3_reader(cluster)
        cluster.kubectl.apply(cluster.base())
        versions = [cluster.train(), cluster.train()]
        lost = count(cluster, versions, arguments) if arguments.switches else 0
        if arguments.timed:
            swaps_latency.report(cluster, versions, arguments.timed)
    if lost:
        sys.exit(f"The operator's switches lost {lost} requests.")


if __name__ == "__main__":
    main()
