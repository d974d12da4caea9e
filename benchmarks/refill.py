"""How soon all adapters serve again after every Triton pod is replaced, with and without operator.

    python -m benchmarks.refill [--adapters 8] [--rounds 3]

Half of the tiny adapters are merged, and half are runtime adapters. The two cases take turns. Each
is timed from the deletion of both pods until both new ones are ready. Then every adapter must
answer on both as PEFT does.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.e2e.cluster import Cluster, Version, eventually
from triton_lora.sandbox.lifecycle import running


def replace_pods(cluster: Cluster, adapters: dict[str, Version]) -> float:
    before, start = cluster.ready_replicas().keys(), time.monotonic()
    cluster.kubectl("delete", "pod", *before, "--wait=false")

    def new_hosts() -> list[str] | None:
        hosts = [host for pod, host in cluster.ready_replicas().items() if pod not in before]
        return hosts if len(hosts) == len(before) else None

    hosts = eventually(new_hosts, seconds=300)
    seconds = time.monotonic() - start
    for name, version in adapters.items():
        if not cluster.answers_as(name, version, hosts):
            raise SystemExit(f"A new pod is ready, and {name} does not answer as PEFT does.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options, attended, alone = parser.parse_args(), list[float](), list[float]()
    with tempfile.TemporaryDirectory() as name, running(Path(name, "sandbox")) as state:
        cluster = Cluster(state, Path(name))
        cluster.kubectl.apply(cluster.base())
        adapters = {f"adapter-{number}": cluster.train() for number in range(options.adapters)}
        for number, (adapter, version) in enumerate(adapters.items()):
            cluster.serve(adapter, version.uri, mode=("Merged", "Runtime")[number % 2])
        for _ in range(options.rounds):
            attended.append(replace_pods(cluster, adapters))
            with cluster.no_operator():
                alone.append(replace_pods(cluster, adapters))
            cluster.restart_operator()
    figures = (median(attended), median(alone), median(alone) / median(attended))
    print("| Adapters | With the operator, s | Without it, s | Ratio |\n|---|---|---|---|")
    print("| {} | {:.1f} | {:.1f} | {:.2f}x |".format(options.adapters, *figures))


if __name__ == "__main__":
    main()
