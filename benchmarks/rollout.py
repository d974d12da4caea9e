"""How long an update, a revert and an abort take on the sandbox, and the operator's share.

    python -m benchmarks.rollout [--rounds 5]

The model is the demo's, on two replicas. Each round rolls out new bytes and goes back,
then takes other bytes to both replicas and aborts them.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.timeline import serve_first, time_abort, time_change, variant
from triton_lora.sandbox.demo.training import BASE, Trainer
from triton_lora.sandbox.lifecycle import running
from triton_lora.sandbox.session import Session, manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name, running(Path(name, "sandbox")) as state:
        session, adapter = Session(state), Trainer().train("billing", Path(name, "v0")).folder
        first = session.upload(adapter, "v0")
        base = manifest("BaseModel", "base", pool="triton", source={"uri": f"hf://{BASE}"})
        serve_first(session, base, "timed", first)
        updates, reverts, aborts = [], [], []
        for number in range(1, rounds + 1):
            uri = session.upload(variant(adapter, number), f"v{number}")
            updates.append(time_change(session, "timed", uri))
            reverts.append(time_change(session, "timed", first))
            uri = session.upload(variant(adapter, -number), f"aborted{number}")
            aborts.append(time_abort(session, "timed", uri))

    print("| | Median s | Worst s | Share of an update |\n|---|---|---|---|")
    for title, seconds in {
        "Update, apply to `Ready`": [each.total for each in updates],
        "of which Jobs": [each.jobs for each in updates],
        "of which Triton's loads": [each.loads for each in updates],
        "of which the operator": [each.operator for each in updates],
        "Revert, apply to `Ready`": [each.total for each in reverts],
        "Abort, to the old revision on all replicas": aborts,
    }.items():
        share = median(part / update.total for part, update in zip(seconds, updates, strict=True))
        print(f"| {title} | {median(seconds):.2f} | {max(seconds):.2f} | {share:.0%} |")


if __name__ == "__main__":
    main()
