"""Measures how much of an update is left once the merged weights are rounded to their type.

A weight that moves by less than half a step of its type is rounded back to where it was.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from triton_lora.errors import Refusal
from triton_lora.lora.formats.dtypes import STORED_AS, Floats, decode, encode
from triton_lora.lora.formats.tensors import RowReader
from triton_lora.lora.updates import WeightUpdate

# docs/reference/adapters.md has the measurements behind these limits. The outputs lose a smaller
# share of the effect than the weights lose of the update. Rounding noise reaches the outputs at a
# third of its size.
_LEAST_KEPT = 0.8
_MOST_ERROR = 1.0
# The share of noise at which probes become inconclusive.
_MOST_UNVERIFIED_ERROR = 0.5
# Samples for each block of 65,536 weights. A tensor of 1,000 x 1,000 gives 16,000.
_SAMPLES = 1024
_NAMES = {"F64": "fp64"} | {stored: name for name, stored in STORED_AS.items()}


class Survival:
    """Measures the rounding of all low-rank updates that pass through `blocks`.

    Whole tensors do not count: a new head is large, and would hide the loss of all the rest.
    """

    def __init__(self) -> None:
        self._update = self._kept = self._error = 0.0
        self._dtypes: set[str] = set()

    def blocks(self, update: WeightUpdate, read: RowReader | None, dtype: str) -> Iterator[Floats]:
        """Yields `update.blocks(read)`, and measures what rounding to `dtype` does to them."""
        if update.delta is None:
            yield from update.blocks(read)
            return
        # Both ask for the same rows in turn, so the base is read once.
        read = lru_cache(maxsize=1)(read) if read else None
        unmerged = replace(update, delta=None, magnitude=None).blocks(read)
        self._dtypes.add(dtype)
        for before, after in zip(unmerged, update.blocks(read), strict=True):
            # An odd step samples all columns, even if the width is a power of two.
            step = after.size // _SAMPLES | 1
            pair = np.stack([before.ravel()[::step], after.ravel()[::step]])
            exact = pair.astype(np.float64)
            rounded = decode(encode(pair, dtype, update.name), dtype).astype(np.float64)
            change, error = exact[1] - exact[0], rounded[1] - exact[1]
            self._update += step * float(change @ change)
            self._kept += step * float((rounded[1] - rounded[0]) @ change)
            self._error += step * float(error @ error)
            yield after

    @property
    def kept(self) -> float:
        """The strength at which the update is in the written weights: 1 is all of it."""
        return self._kept / self._update if self._update else 1.0

    @property
    def error(self) -> float:
        """The size of the rounding error, as a share of the update's."""
        return math.sqrt(self._error / self._update) if self._update else 0.0

    def __str__(self) -> str:
        types = " and ".join(sorted(_NAMES[dtype] for dtype in self._dtypes))
        return (
            f"Rounding{types and f' to {types}'} keeps {min(self.kept, 1):.1%} of the update, "
            f"with an error of {self.error:.1%} of its size"
        )

    def require_enough(self) -> None:
        """Refuses an update that is lost in rounding. `merge` has no probes to judge by."""
        self._require(_MOST_ERROR, "--dtype")

    def require_servable(self, *, is_conclusive: bool, is_llm: bool = False) -> None:
        """Refuses a build's lost update. Conclusive probes show that any noise is harmless."""
        most_error = math.inf if is_conclusive else _MOST_UNVERIFIED_ERROR
        self._require(most_error, "engine.precision (for a local build, --precision)", is_llm)

    def _require(self, most_error: float, setting: str, is_llm: bool = False) -> None:
        if self.kept >= _LEAST_KEPT and self.error <= most_error:
            return
        # An LLM engine cannot be built in fp32.
        fix = "Use mode Runtime, which merges nothing" if is_llm else f"Set {setting} to fp32"
        if "BF16" in self._dtypes:
            fix += f", or set {setting} " if is_llm else ", or "
            fix += "to fp16, whose steps are 8 times finer"
        elif "F16" not in self._dtypes:
            fix = "Check the scale, and that the adapter was trained"
        raise Refusal(
            "UpdateLostInRounding",
            f"The adapter's update is too small for the precision of the weights. {self}. {fix}.",
        )
