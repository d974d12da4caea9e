"""The requests on which Merged and Runtime are compared, and how they are timed."""

import time
from collections.abc import Callable
from statistics import median

import numpy as np

_RANDOM = np.random.default_rng(0)


def _texts(rows: int, tokens: int) -> dict[str, np.ndarray]:
    ids = _RANDOM.integers(1000, 9000, (rows, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def _step(side: int) -> dict[str, np.ndarray]:
    return {
        "sample": _RANDOM.standard_normal((2, 4, side, side), np.float32),
        "timestep": np.full((2, 1), 500, np.float32),
        "encoder_hidden_states": _RANDOM.standard_normal((2, 77, 768), np.float32),
    }


REQUESTS = {
    "bert": {
        "1 text of 16 tokens": _texts(1, 16),
        "1 text of 128 tokens": _texts(1, 128),
        "4 texts of 128 tokens": _texts(4, 128),
    },
    "unet": {"a guided step at 256 pixels": _step(32)},
}


def interleaved(
    one: Callable[[], object], other: Callable[[], object], rounds: int
) -> tuple[float, float, float]:
    """Returns the median milliseconds of each, and the median of `other` over `one`."""

    def timed(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return 1000 * (time.perf_counter() - start)

    # The first round warms both up.
    _, *pairs = [(timed(one), timed(other)) for _ in range(rounds + 1)]
    first, second = (median(each) for each in zip(*pairs, strict=True))
    return first, second, median(b / a for a, b in pairs)
