"""How long the standby takes to follow a leader that is stopped or killed, on the sandbox.

    python -m benchmarks.takeover [--rounds 5]

The chart's defaults: two replicas and a Lease of 15 s. The clock starts before the pod's deletion.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.e2e.cluster import Cluster, eventually
from tests.e2e.operator_release import Operator, name_of, value
from triton_lora.sandbox.lifecycle import running


def time_takeover(cluster: Cluster, operator: Operator, killed: bool) -> tuple[float, float]:
    """Seconds until the standby leads, and until it has reconciled the pool."""
    leader, standby = operator.settled(2)
    process, began = cluster.process_of(leader), time.monotonic()
    if killed:
        # As when its node is lost: no release, and no restart that would take the Lease back.
        process.suspend()
        cluster.kubectl("delete", "pod", name_of(leader), "--force", "--grace-period=0")
    else:
        cluster.kubectl("delete", "pod", name_of(leader), "--wait=false")
    seconds = []
    for metric, labels in (("leader", {}), ("condition", {"kind": "TritonPool", "type": "Ready"})):
        eventually(lambda m=metric, of=labels: value(standby, m, **of), longest_pause=0.05)
        seconds.append(time.monotonic() - began)
    return seconds[0], seconds[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name, running(Path(name, "sandbox")) as state:
        cluster = Cluster(state, Path(name))
        operator = Operator(cluster)
        operator.install(replicas=2)
        print("| The leader is | Leads, median s | Worst | Has reconciled, median s | Worst |")
        print("|---|---|---|---|---|")
        for title, killed in (("Stopped", False), ("Killed", True)):
            times = [time_takeover(cluster, operator, killed) for _ in range(rounds)]
            cells = (f"{median(each):.1f} | {max(each):.1f}" for each in zip(*times, strict=True))
            print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
