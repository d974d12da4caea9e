"""An adapter as the two tensors that TensorRT-LLM takes with a request."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from triton_lora.api.recipe import Precision
from triton_lora.backends.tensorrt_llm.files import LORA_CONFIG_FILE, LORA_WEIGHTS_FILE
from triton_lora.backends.tensorrt_llm.packing.rows import (
    Row,
    RuntimeLimits,
    runtime_rows,
    use_merged,
)
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.formats.dtypes import STORAGE, STORED_AS, encode
from triton_lora.lora.plan import MergePlan, require_nothing_kept

if TYPE_CHECKING:
    from triton_lora.builder.bases import Base

# A JSON number holds no more.
_LARGEST_TASK_ID = (1 << 53) - 1
# NumPy has no bfloat16, and NVIDIA's converter writes it as two opaque bytes.
_NPY_TYPES: dict[Precision, str] = {"fp32": "<f4", "fp16": "<f2", "bf16": "|V2"}


@dataclass(frozen=True)
class Pack:
    rows: list[Row]
    """They read the adapter's file, one at a time, so it has to stay where it is."""
    precision: Precision
    base: BaseIndex

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), max(row.width for row in self.rows)

    @property
    def config(self) -> NDArray[np.int32]:
        """Each row's module, layer and rank. Triton's stock config has no column for DoRA."""
        return np.array([(row.module_id, row.layer, row.delta.rank) for row in self.rows], "<i4")

    def encoded_rows(self) -> Iterator[bytes]:
        """Yields each row as A, then B, then zeros up to the widest row."""
        dtype = STORED_AS[self.precision]
        size = self.shape[1] * STORAGE[dtype].itemsize
        for row in self.rows:
            try:
                parts = [encode(factor, dtype, row.name).tobytes() for factor in row.factors()]
            except Refusal as error:
                cause = f"A factor of {row.name} overflows {self.precision} once it is scaled"
                raise use_merged(cause, self.base, "lower the scale") from error
            yield b"".join(parts).ljust(size, b"\0")

    def task_id(self) -> int:
        """Hashes the content, since the runtime keeps the old weights under an id that it knows.

        It encodes every row, so it also refuses a factor that overflows.
        """
        digest = hashlib.sha256(json.dumps([self.precision, self.config.tolist()]).encode())
        for data in self.encoded_rows():
            digest.update(data)
        return int.from_bytes(digest.digest(), "big") % _LARGEST_TASK_ID + 1

    def write(self, folder: Path) -> dict[str, Path]:
        header = {
            "descr": _NPY_TYPES[self.precision],
            "fortran_order": False,
            "shape": (1, *self.shape),
        }
        with (folder / LORA_WEIGHTS_FILE).open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(self.encoded_rows())
        np.save(folder / LORA_CONFIG_FILE, self.config[None])
        return {name: folder / name for name in (LORA_WEIGHTS_FILE, LORA_CONFIG_FILE)}


def pack_adapter(
    plan: MergePlan, base: "Base", limits: RuntimeLimits, precision: Precision
) -> Pack:
    """Returns the packed adapter, or refuses one of which an engine would lose any part."""
    require_nothing_kept(plan)
    if plan.settings:
        changed = ", ".join(plan.settings)
        raise use_merged(f"The config.json beside the adapter changes {changed}", base.index)
    return Pack(runtime_rows(plan, base.index, limits, base.checkpoint), precision, base.index)
