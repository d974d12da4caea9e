"""The clients' latency while an adapter flips, against that in the pauses between the flips."""

import asyncio
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from statistics import mean
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.changes import changes_on, introduce
from tests.e2e.cluster import Cluster, Version
from triton_lora.sandbox.traffic import Exchange

# So short that a stall of the server meets a request of every client.
_PAUSE_SECONDS = 0.005
_SETTLE_SECONDS = 0.2
_REST_SECONDS = 0.7
_HEADER = (
    "| Repository | Cores | Requests | Steady p50, ms | p99 | In flips, p50 | p99 | Ratio "
    "| Triton's cores busy, steady | In flips |\n" + "|---" * 10 + "|"
)


class Moment(NamedTuple):
    time: float
    idle_seconds: float
    """The mean of the cores that this process shares with Triton."""

    @classmethod
    def now(cls) -> "Moment":
        cores = psutil.cpu_times(percpu=True)
        return cls(time.monotonic(), mean(cores[each].idle for each in os.sched_getaffinity(0)))


Span = tuple[Moment, Moment]


def report(cluster: Cluster, versions: list[Version], flips: int) -> None:
    cluster.warm_up()
    pool = cluster.start_triton("local", sidecar=True)
    cluster.kubectl.apply(pool, cluster.base("local", pool="local"))
    print(_HEADER)
    for repository, app, base in (("S3", "triton", "bert"), ("Sidecar", "local", "local")):
        hosts = cluster.hosts(app)
        introduce(cluster, {base: "1h"}, versions, base)
        coming = itertools.cycle(versions)
        for cores, placing in (("Shared", nullcontext()), ("Apart", _apart(cluster))):
            traffic = cluster.traffic_of(base, versions, hosts, pause_seconds=_PAUSE_SECONDS)
            with placing, traffic:
                rests, changes = asyncio.run(_flip(cluster, base, coming, flips))
            if traffic.failures:
                raise SystemExit(traffic.failures[0])
            steady, flipping = (_milliseconds(traffic.exchanges, e) for e in (rests, changes))
            figures = [np.percentile(each, p) for each in (steady, flipping) for p in (50, 99)]
            print(
                f"| {repository} | {cores} | {len(steady):,} + {len(flipping):,} |",
                *(f"{each:.1f} |" for each in figures),
                f"{figures[3] / figures[1]:.2f}x |",
                *(f"{_busy(each):.0%} |" for each in (rests, changes)),
                flush=True,
            )


async def _flip(
    cluster: Cluster, name: str, coming: Iterator[Version], flips: int
) -> tuple[list[Span], list[Span]]:
    rests, spans = [], []
    async with changes_on(cluster) as changes:
        for version in itertools.islice(coming, flips):
            await asyncio.sleep(_SETTLE_SECONDS)
            start = Moment.now()
            await asyncio.sleep(_REST_SECONDS)
            rests.append((start, start := Moment.now()))
            await changes.serve(name, version)
            spans.append((start, Moment.now()))
    return rests, spans


def _milliseconds(exchanges: Sequence[Exchange], spans: list[Span]) -> list[float]:
    """Of the requests that were sent within one of the spans."""
    within = (e for e in exchanges if any(a.time <= e.sent_at < b.time for a, b in spans))
    return [each.seconds * 1000 for each in within]


def _busy(spans: list[Span]) -> float:
    idle = sum(end.idle_seconds - start.idle_seconds for start, end in spans)
    return 1 - idle / sum(end.time - start.time for start, end in spans)


@contextmanager
def _apart(cluster: Cluster) -> Iterator[None]:
    """Gives Triton and its clients half of the cores, and all that has other nodes the rest."""
    cores = sorted(os.sched_getaffinity(0))
    serving, others = cores[: len(cores) // 2] or cores, cores[len(cores) // 2 :]
    supervisor = cluster.supervisor()
    everyone = [supervisor, *supervisor.children(recursive=True), psutil.Process()]
    servers = [each for each in supervisor.children() if each.name() == "tritonserver"]
    stubs = [stub for each in servers for stub in each.children(recursive=True)]
    _pin(everyone, others)
    _pin([*servers, *stubs, psutil.Process()], serving)
    try:
        yield
    finally:
        _pin(everyone, cores)


def _pin(processes: list[psutil.Process], cores: list[int]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores)
