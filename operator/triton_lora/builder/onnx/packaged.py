"""One module per Triton backend, each with a `package` function of the same signature."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Packaged:
    files: dict[str, Path]
    """By their names in the model's version folder."""
    toolchain: dict[str, str]
    timings: bytes | None = None
    """The timing cache after this build, where the backend has one."""
    activations: int | None = None
    """The bytes of GPU memory that each instance reserves, where the backend tells."""
