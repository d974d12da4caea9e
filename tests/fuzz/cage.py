"""Feeds a parser seeded inputs in a process of its own, with caps on memory and time."""

import faulthandler
import importlib
import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

from triton_lora.errors import Refusal

MEMORY = 2**30
# Of the processor, for each input, so that a busy machine does not count against it.
SECONDS = 3


def fuzz(target, folder, count):
    """Counts the reasons of the refusals. Anything else fails, and leaves its input in `folder`.

    `target` gets a random generator, the folder of sound files and an empty one.
    """
    command = [sys.executable, "-m", __name__, target.__module__, target.__name__, folder, count]
    child = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    *seeds, last = ["", *child.stdout.splitlines()]
    assert child.returncode == 0, f"Seed {last}, in {folder / 'case'}:\n{child.stderr[-4000:]}"
    assert len(seeds) > count
    return Counter(json.loads(last))


def _run(target, folder, count):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    # The signal then ends the process, even in the middle of a call into C.
    faulthandler.register(signal.SIGPROF, chain=True)
    warnings.simplefilter("ignore")
    outcomes, case = Counter(), folder / "case"
    for seed in range(count):
        shutil.rmtree(case, ignore_errors=True)
        case.mkdir()
        print(seed, flush=True)
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            target(random.Random(seed), folder, case)
            outcomes["accepted"] += 1
        except Refusal as refusal:
            _require_clear(refusal)
            outcomes[refusal.reason] += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps(outcomes))


def _require_clear(refusal):
    assert len(refusal.message.encode().split()) > 5, refusal.message
    cause = refusal
    while cause := cause.__cause__:
        assert not isinstance(cause, MemoryError), "it was refused only because of the cap"


if __name__ == "__main__":
    module, name, folder, count = sys.argv[1:]
    _run(getattr(importlib.import_module(module), name), Path(folder), int(count))
