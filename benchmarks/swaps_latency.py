"""The clients' latency while an adapter is switched, and in the pauses in between."""

import asyncio
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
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
    "| Repository | Cores | Requests | Steady p50, ms | p99 | Switching, p50 | p99 | Ratio "
    "| Triton's cores busy, steady | Switching |\n" + "|---" * 10 + "|"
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


def report(cluster: Cluster, versions: list[Version], switches: int) -> None:
    cluster.warm_up()
    pool = cluster.start_triton("local", sidecar=True)
    cluster.kubectl.apply(pool, cluster.base("local", pool="local"))
    repositories = (("S3", "triton", "bert"), ("Sidecar", "local", "local"))
    for _, _, base in repositories:
        introduce(cluster, {base: "1h"}, versions, base)
    coming = {base: itertools.cycle(versions) for _, _, base in repositories}
    print(_HEADER)
    for cores, placing in (("Shared", nullcontext), ("Apart", _apart), ("Yielded", _yielded)):
        for repository, app, base in repositories:
            hosts = cluster.hosts(app)
            traffic = cluster.traffic_of(base, versions, hosts, pause_seconds=_PAUSE_SECONDS)
            with placing(cluster), traffic:
                rests, changes = asyncio.run(_switch(cluster, base, coming[base], switches))
            if traffic.failures:
                raise SystemExit(traffic.failures[0])
            steady, switching_to = (_milliseconds(traffic.exchanges, e) for e in (rests, changes))
            figures = [np.percentile(each, p) for each in (steady, switching_to) for p in (50, 99)]
            print(
                f"| {repository} | {cores} | {len(steady):,} + {len(switching_to):,} |",
                *(f"{each:.1f} |" for each in figures),
                f"{figures[3] / figures[1]:.2f}x |",
                *(f"{_busy(each):.0%} |" for each in (rests, changes)),
                flush=True,
            )


async def _switch(
    cluster: Cluster, name: str, coming: Iterator[Version], switches: int
) -> tuple[list[Span], list[Span]]:
    rests, spans = [], []
    async with changes_on(cluster) as changes:
        for version in itertools.islice(coming, switches):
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
    near, far = _processes(cluster)
    _each_thread(far, os.sched_setaffinity, others)
    _each_thread(near, os.sched_setaffinity, serving)
    try:
        yield
    finally:
        _each_thread(near + far, os.sched_setaffinity, cores)


@contextmanager
def _yielded(cluster: Cluster) -> Iterator[None]:
    """All that has other nodes runs only on a core that is idle. Only root could undo that."""
    _each_thread(_processes(cluster)[1], os.sched_setscheduler, os.SCHED_IDLE, os.sched_param(0))
    yield


def _processes(cluster: Cluster) -> tuple[list[psutil.Process], list[psutil.Process]]:
    """Triton with its clients, and the rest."""
    supervisor = cluster.supervisor()
    servers = [each for each in supervisor.children() if each.name() == "tritonserver"]
    stubs = [stub for each in servers for stub in each.children(recursive=True)]
    near = [*servers, *stubs, psutil.Process()]
    return near, [e for e in (supervisor, *supervisor.children(recursive=True)) if e not in near]


def _each_thread(processes: list[psutil.Process], call: Callable, *arguments: object) -> None:
    for process in processes:
        with suppress(psutil.Error):
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    call(thread.id, *arguments)
