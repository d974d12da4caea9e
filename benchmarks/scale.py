"""A thousand adapters, each on 2 of 20 replicas: starts, rest, and one update among them.

    python -m benchmarks.scale [--adapters 100 1000] [--rest 30] [--updates 9] [--long-rest 0]
        [--against COMMIT]

Each start is timed from the creation of a new operator process:

- First rollout: the adapters that this size adds are inspected and built, and have never served.
- Cold start: status and the store are in place, and all 20 Tritons have restarted and are empty.
  It ends when every adapter is Ready, and has been read back from both replicas in its Service.
- Restart: all is loaded. It ends when the operator has been through every adapter.

The Tritons are simulated and load at once, so the time is that of the operator, the API server and
the sidecars, which all share this machine.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, suppress
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.parts.scale_fleet import ADAPTERS, COPIES, NAMESPACE, Fleet, name_of, source_of
from benchmarks.parts.scale_meters import Operator
from benchmarks.parts.scale_release import cold_start_of
from triton_lora.api.model import Json
from triton_lora.kube.client import Kube
from triton_lora.sandbox.lifecycle import running
from triton_lora.sandbox.session import Session, holds

_LONGEST_SECONDS = 900
# The clean-up surveys the store once the adapters have been still for 4 to 8 s.
_QUIET_SECONDS = 9


class Benchmark:
    def __init__(self, kube: Kube, fleet: Fleet, operator: Operator) -> None:
        self.starts = [
            "| Start | Adapters | Seconds | Operator's CPU seconds | Reconciles | API writes "
            "| Store requests | Triton calls | Peak MiB |",
            9 * "|---" + "|",
        ]
        self.rests = [
            "| Adapters at rest | Seconds | Reconciles | API writes | Store requests "
            "| Triton calls a second | Share of a core | MiB |",
            8 * "|---" + "|",
        ]
        self.updates = ["| One update among | Median s | Worst s | Ratio |", 4 * "|---" + "|"]
        self.cpu_seconds: dict[str, float] = {}
        """Of the last start of each kind."""
        self._kube, self._fleet, self._operator = kube, fleet, operator
        self._sources = iter(range(10**6, 2 * 10**6))
        self._alone: float | None = None

    async def first_rollout(self, size: int) -> None:
        await self._operator.stop()
        added = size - self._fleet.size
        await self._fleet.grow(size)
        await self._start(f"First rollout of {added}", self._until_all_serve)

    async def cold_start(self) -> None:
        await self._operator.stop()
        await self._fleet.restart_replicas()
        await self._start("Cold start", self._until_all_serve)

    async def restart(self) -> None:
        await self._operator.stop()
        await self._start("Restart", self._until_all_seen)

    async def rest(self, seconds: float) -> None:
        await self._until_quiet()
        before, start = await self._operator.usage(), time.monotonic()
        await asyncio.sleep(seconds)
        used, seconds = await self._operator.usage() - before, time.monotonic() - start
        _add_row(
            self.rests,
            self._fleet.size,
            f"{seconds:.0f}",
            used.reconciles,
            used.api_writes,
            used.store_requests,
            f"{used.triton_calls / seconds:.1f}",
            f"{used.cpu_seconds / seconds:.1%}",
            f"{self._operator.mebibytes()[0]:.0f}",
        )

    async def update(self, rounds: int) -> None:
        """New bytes each time: from the write until a watch shows Ready for them."""
        # The newest adapter, since one that was updated before has more Jobs of its own to read.
        name, times = name_of(self._fleet.size), []
        for _ in range(rounds):
            await self._fleet.prepare_update(name, number := next(self._sources))
            await asyncio.sleep(1)
            change, start = {"spec": {"source": source_of(number)}}, time.monotonic()
            patched = await self._kube.patch(ADAPTERS, NAMESPACE, name, change)
            await self._until(
                lambda each: holds(each, "Ready"),
                1,
                fieldSelector=f"metadata.name={name}",
                resourceVersion=patched["metadata"]["resourceVersion"],
            )
            times.append(time.monotonic() - start)
            self._fleet.require_right_answers()
        self._alone = self._alone or median(times)
        figures = (median(times), max(times), median(times) / self._alone)
        _add_row(self.updates, self._fleet.size, *(f"{each:.2f}" for each in figures))

    async def _start(self, title: str, until) -> None:
        before = await self._operator.usage()
        start = await self._operator.start()
        await until()
        seconds, used = time.time() - start, await self._operator.usage() - before
        self._fleet.require_right_answers()
        self.cpu_seconds[title] = used.cpu_seconds
        _add_row(
            self.starts,
            title,
            self._fleet.size,
            f"{seconds:.1f}",
            f"{used.cpu_seconds:.1f}",
            used.reconciles,
            used.api_writes,
            used.store_requests,
            used.triton_calls,
            f"{self._operator.mebibytes()[1]:.0f}",
        )

    async def _until_all_serve(self) -> None:
        incarnations = {
            f"{pod['metadata']['uid']}/{pod['status']['containerStatuses'][0]['restartCount']}"
            for pod in await self._fleet.running_pods()
        }

        def serves(adapter: Json) -> bool:
            replicas = adapter["status"].get("replicas", [])
            routed = [each["routed"] and each["incarnation"] in incarnations for each in replicas]
            return holds(adapter, "Ready") and routed == COPIES * [True]

        await self._until(serves, self._fleet.size, resourceVersion="0")

    async def _until(self, check: Callable[[Json], bool], count: int, **query: str) -> None:
        """Waits until so many adapters pass the check at the same time."""
        passed: set[str] = set()
        path, query = ADAPTERS.path(NAMESPACE), query | {"watch": "true"}
        async with aclosing(self._kube.stream(path, query, _LONGEST_SECONDS)) as lines:
            async for line in lines:
                adapter = json.loads(line)["object"]
                (passed.add if check(adapter) else passed.discard)(adapter["metadata"]["name"])
                if len(passed) == count:
                    return
        raise SystemExit("The API server has ended the watch.")

    async def _until_all_seen(self) -> None:
        """An adapter shows in the metrics after its first reconcile."""
        async with asyncio.timeout(_LONGEST_SECONDS):
            while True:
                await asyncio.sleep(0.5)
                with suppress(aiohttp.ClientConnectionError):
                    seen = (await self._operator.metrics()).get("triton_lora_adapter_has_served")
                    if seen == self._fleet.size:
                        return

    async def _until_quiet(self) -> None:
        before = None
        async with asyncio.timeout(_LONGEST_SECONDS):
            while before != (before := (await self._operator.usage()).store_requests):
                await asyncio.sleep(_QUIET_SECONDS)


def _add_row(table: list[str], *cells: object) -> None:
    table.append(f"| {' | '.join(map(str, cells))} |")
    print(table[-1], file=sys.stderr)


async def measure(session: Session, options: argparse.Namespace) -> Benchmark:
    async with AsyncExitStack() as stack:
        kube = await Kube.connect(str(session.state.kubeconfig))
        stack.push_async_callback(kube.close)
        fleet = Fleet(session, kube, stack)
        await fleet.start()
        benchmark = Benchmark(kube, fleet, Operator(session.state, kube, fleet))
        await benchmark.first_rollout(1)
        await benchmark.update(options.updates)
        sizes = sorted(options.adapters)
        for size in sizes:
            await benchmark.first_rollout(size)
            await benchmark.cold_start()
            if size in (sizes[0], sizes[-1]):
                await benchmark.rest(options.rest)
        await benchmark.update(options.updates)
        await benchmark.restart()
        if options.long_rest:
            await benchmark.rest(options.long_rest)
    return benchmark


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--adapters", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--rest", type=float, default=30, help="seconds")
    parser.add_argument("--updates", type=int, default=9)
    parser.add_argument(
        "--long-rest", type=float, default=0, help="seconds; 2400 take in a resync of 1,000"
    )
    parser.add_argument("--against", metavar="COMMIT", help="also measure its largest cold start")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        with running(Path(name, "sandbox")) as state:
            benchmark = asyncio.run(measure(Session(state), options))
        if commit := options.against:
            cells = cold_start_of(commit, max(options.adapters), Path(name, "earlier"))
            _add_row(benchmark.starts, f"Cold start at {commit}", *cells[1:])
            share = benchmark.cpu_seconds["Cold start"] / float(cells[3])
            benchmark.starts.append(f"\nA cold start takes {share:.2f} of the CPU at {commit}.")
    for table in (benchmark.starts, benchmark.rests, benchmark.updates):
        print(*table, sep="\n", end="\n\n")


if __name__ == "__main__":
    main()
