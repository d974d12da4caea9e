"""Counts the Jobs that a fleet costs: 40 adapters on two GPU types, half of them in fp16.

    python -m benchmarks.fleet [--adapters 40]

The GPU types are pretended, and the models are tiny and built for onnxruntime, so that they serve.
The counts come from the API server's audit log. It fails if they are not the least possible.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.e2e.cluster import GPUS, Cluster
from triton_lora.sandbox.lifecycle import running
from triton_lora.sandbox.session import has_settled, holds

PRECISIONS = ("fp32", "fp16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--adapters", type=int, default=40)
    count = parser.parse_args().adapters
    with tempfile.TemporaryDirectory() as name, running(Path(name, "sandbox"), GPUS) as state:
        cluster = Cluster(state, Path(name))
        (pool, _) = (cluster.start_triton("fleet", replicas=1, gpu=gpu) for gpu in GPUS)
        cluster.kubectl.apply(pool)
        hosts = cluster.hosts("fleet")
        versions = {f"adapter-{number}": cluster.train() for number in range(count)}
        resources = [cluster.base(each, "fleet", engine={"precision": each}) for each in PRECISIONS]
        for number, (adapter, version) in enumerate(versions.items()):
            resources.append(cluster.adapter(adapter, version.uri, PRECISIONS[number % 2]))

        print("| | Inspect Jobs | Exports | Builds | Seconds |\n|---|---|---|---|---|")
        for title, least in (
            ("First apply", (2, count)),
            ("Deleted and applied again", (0, 0)),
        ):
            before, start = len(cluster.jobs_created()), time.monotonic()
            cluster.kubectl.apply(*resources)
            for adapter in versions:
                if not holds(
                    next(filter(has_settled, cluster.watch(f"lora/{adapter}", 900))), "Ready"
                ):
                    sys.exit(cluster.kubectl("get", "lora", "-o", "wide"))
            seconds = time.monotonic() - start
            jobs = Counter(job.split("-")[-2] for job in cluster.jobs_created()[before:])
            counts = " | ".join(str(jobs[step]) for step in ("inspect", "export", "build"))
            print(f"| {title} | {counts} | {seconds:.0f} |")
            for adapter, version in versions.items():
                for answer in cluster.answers(adapter, hosts=hosts):
                    if abs(answer["logits"] - version.logits).max() > 1e-2:
                        sys.exit(f"{adapter} does not answer as PEFT does")
            if (jobs["export"], jobs["build"]) != least:
                sys.exit(f"There should have been {least[0]} exports and {least[1]} builds.")
            cluster.kubectl("delete", "lora,basemodel,jobs", "--all")


if __name__ == "__main__":
    main()
