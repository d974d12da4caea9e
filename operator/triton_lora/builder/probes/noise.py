"""The error that a correct engine makes by rounding alone."""

import math

import numpy as np
from numpy.typing import NDArray


def measure_noise(rounded: NDArray[np.float64], exact: NDArray[np.float64], bits: int) -> float:
    # No engine can be expected to do better than the rounding of its answer alone.
    size = float(np.linalg.norm(exact))
    least = max(2.0 ** -(bits + 1) * size, float(np.finfo(np.float16).smallest_normal))
    measured = float(np.linalg.norm(rounded - exact))
    return max(measured, least) if math.isfinite(measured) else least
