"""Records a staged rollout and a revert on the sandbox under traffic, and draws them.

    python -m benchmarks.rollout_picture [--out docs/rollout.svg]

The model is the demo's, on four replicas. Each has an HTTP and a gRPC client, and every answer is
compared with PEFT's.
"""

import argparse
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.parts.rollout_svg import FAILED, Recording, draw
from benchmarks.timeline import serve_first
from triton_lora.sandbox.demo.training import BASE, QUESTIONS, Trainer
from triton_lora.sandbox.lifecycle import running
from triton_lora.sandbox.session import Session, condition, has_settled, holds, manifest
from triton_lora.sandbox.traffic import Traffic
from triton_lora.verification.probes import Tensors

_NAME = "support"
_REPLICAS = 4
_STEPS = [
    {"replicas": 1},
    {"analysis": {"duration": "10s"}},
    {"replicas": "50%"},
    {"pause": {"duration": "6s"}},
]
_MARGIN_SECONDS = 6


@contextmanager
def recorded(session: Session, traffic: Traffic) -> Iterator[tuple[Recording, float]]:
    """With the moment that its times count from."""
    recording, ended, start = Recording([], [], []), threading.Event(), time.monotonic()

    def counts() -> Counter[str]:
        return traffic.totals() + Counter({FAILED: len(traffic.failures)})

    def count_requests() -> None:
        before = Counter[str]()
        while not ended.wait(start + len(recording.seconds) + 1 - time.monotonic()):
            recording.seconds.append((now := counts()) - before)
            before = now

    def note_events() -> None:
        for line in events.stdout or ():
            recording.events.append((time.monotonic() - start, line.decode().strip()))

    ours = f"--field-selector=involvedObject.name={_NAME}"
    reasons = '--output=jsonpath={.reason}{"\\n"}'
    with session.kubectl.stream("get", "events", "--watch-only", ours, reasons) as events:
        threads = [threading.Thread(target=each) for each in (count_requests, note_events)]
        for thread in threads:
            thread.start()
        try:
            yield recording, start
        finally:
            ended.set()
            events.kill()
            for thread in threads:
                thread.join()


def record(session: Session, folder: Path) -> tuple[Recording, list[str]]:
    """With the requests that failed."""
    trainer = Trainer()
    teams = {"v1": "billing", "v2": "retention"}
    versions = {name: trainer.train(team, folder / name) for name, team in teams.items()}
    uris = {name: session.upload(each.folder, name) for name, each in versions.items()}

    def recognise(answer: Tensors) -> str | None:
        logits = answer["logits"]
        fits = (n for n, each in versions.items() if np.allclose(logits, each.logits, atol=1e-3))
        return next(fits, None)

    session.kubectl("scale", "deployment/triton", f"--replicas={_REPLICAS}")
    session.kubectl("rollout", "status", "deployment/triton")
    spec = {"pool": "triton", "source": {"uri": f"hf://{BASE}"}, "rollout": {"steps": _STEPS}}
    serve_first(session, manifest("BaseModel", "base", **spec), _NAME, uris["v1"])

    hosts = list(session.ready_replicas().values())
    with (
        Traffic(hosts, _NAME, trainer.encode(QUESTIONS), recognise) as traffic,
        recorded(session, traffic) as (recording, start),
    ):
        time.sleep(_MARGIN_SECONDS)
        for name in ("v2", "v1"):
            recording.commands.append((time.monotonic() - start, f"apply {name}"))
            source = {"uri": uris[name]}
            session.kubectl.apply(manifest("LoraAdapter", _NAME, baseModel="base", source=source))
            adapter = next(filter(has_settled, session.watch(f"lora/{_NAME}")))
            if not holds(adapter, "Ready"):
                raise SystemExit(condition(adapter, "Ready")["message"])
            time.sleep(_MARGIN_SECONDS)
    return recording, traffic.failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/rollout.svg")
    out = parser.parse_args().out
    with tempfile.TemporaryDirectory() as name, running(Path(name, "sandbox")) as state:
        recording, failures = record(Session(state), Path(name))
    out.write_text(draw(recording))
    print(f"Wrote {out}: {dict(sum(recording.seconds, Counter()))}")
    if failures:
        raise SystemExit(f"{len(failures)} requests failed: {failures[:5]}")


if __name__ == "__main__":
    main()
