"""How soon the operator reloads a Triton that has restarted, and how soon it notices drift.

    python -m benchmarks.recovery [--rounds 5]

One tiny adapter serves on two replicas. A restart is a SIGKILL, timed by Triton's own log from the
start of its gRPC service. Drift is a call to Triton at a random moment, and is noticed when a watch
shows that the adapter is no longer Ready.
"""

import argparse
import asyncio
import random
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from statistics import median

from tritonclient.grpc import InferenceServerClient

from benchmarks.changes import changes_on, introduce
from benchmarks.s3_reader import use_s3_reader
from tests.e2e.cluster import Cluster, Version, eventually, triton_at
from triton_lora.identity.names import READINESS_MODEL
from triton_lora.sandbox.lifecycle import running
from triton_lora.sandbox.node.container import log_file
from triton_lora.sandbox.session import holds
from triton_lora.triton.config import ALIAS_FILES, reloadable

_NAME = "timed"
_STAMP = re.compile(r"^I(\d{4} [\d:.]+) ", re.M)
# The operator polls this often, so a random wait puts a fault anywhere between two polls.
_PHASE_SECONDS = 2.0

Figures = defaultdict[str, list[float]]


def restart(cluster: Cluster, version: Version, pod: str, figures: Figures) -> None:
    log = log_file(cluster.state, "default", pod, "triton")
    process, start = cluster.process_of(cluster.kubectl.get(f"pod/{pod}")), len(log.read_text())

    def moment(words: str) -> datetime | None:
        line = next((each for each in log.read_text()[start:].splitlines() if words in each), "")
        stamp = _STAMP.match(line)
        return stamp and datetime.strptime(f"2000{stamp[1]}", "%Y%m%d %H:%M:%S.%f")

    time.sleep(random.uniform(0, _PHASE_SECONDS))
    process.kill()
    ready = eventually(lambda: moment(f"successfully loaded '{READINESS_MODEL}'"))
    answering, loading = moment("Started GRPCInferenceService"), moment(f'"loading: {_NAME}--')
    figures["A restarted replica starts loading"].append((loading - answering).total_seconds())
    figures["and may take traffic"].append((ready - answering).total_seconds())
    _require(cluster, version)


async def drift(cluster: Cluster, versions: list[Version], host: str, figures: Figures) -> None:
    history = cluster.kubectl.get(f"lora/{_NAME}")["status"]["history"]
    current, former = (each["builds"][0]["model"] for each in history)

    def point_back(triton: InferenceServerClient) -> None:
        config = reloadable(triton.get_model_config(_NAME, as_json=True)["config"])
        triton.load_model(_NAME, config=config.replace(current, former), files=ALIAS_FILES)

    faults: dict[str, Callable[[InferenceServerClient], None]] = {
        "An unloaded revision": lambda triton: triton.unload_model(current),
        "An unloaded alias": lambda triton: triton.unload_model(_NAME),
        "An alias that points at the old revision": point_back,
    }
    async with changes_on(cluster) as changes:
        for title, fault in faults.items():
            await changes.until(_NAME, lambda each: holds(each, "Ready"))
            await asyncio.sleep(random.uniform(0, _PHASE_SECONDS))
            with triton_at(host) as triton:
                start = time.monotonic()
                await asyncio.gather(
                    asyncio.to_thread(fault, triton),
                    changes.until(_NAME, lambda each: not holds(each, "Ready")),
                )
            figures[f"{title} is noticed"].append(time.monotonic() - start)
            await changes.until(_NAME, lambda each: holds(each, "Ready"))
            figures[f"{title} serves again"].append(time.monotonic() - start)
            _require(cluster, versions[-1])


def _require(cluster: Cluster, version: Version) -> None:
    if not cluster.answers_as(_NAME, version):
        raise SystemExit("A replica that counts as recovered does not answer as PEFT does.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    rounds, figures = parser.parse_args().rounds, Figures(list)
    with tempfile.TemporaryDirectory() as name, running(Path(name, "sandbox")) as state:
        cluster = Cluster(state, Path(name))
        use_s3_reader(cluster)
        cluster.kubectl.apply(cluster.base())
        versions = [cluster.train(), cluster.train()]
        introduce(cluster, {_NAME: "1h"}, versions, "bert")
        (pod, _), (_, host) = cluster.ready_replicas().items()
        for _ in range(rounds):
            restart(cluster, versions[-1], pod, figures)
            asyncio.run(drift(cluster, versions, host, figures))

    print("| | Median, s | Worst, s |\n|---|---|---|")
    for title, seconds in figures.items():
        print(f"| {title} | {median(seconds):.2f} | {max(seconds):.2f} |")


if __name__ == "__main__":
    main()
