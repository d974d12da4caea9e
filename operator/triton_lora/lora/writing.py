"""Writes merged weights as safetensors, holding one block of rows at a time."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from triton_lora.lora.base.checkpoint import Checkpoint
from triton_lora.lora.formats.dtypes import FLOAT_TYPES, STORAGE, encode
from triton_lora.lora.formats.safetensors_file import header_for
from triton_lora.lora.formats.tensors import Shape, StoredTensor, row_ranges
from triton_lora.lora.heads import is_head
from triton_lora.lora.plan import MergePlan
from triton_lora.lora.precision.four_bit import FourBitTensor
from triton_lora.lora.precision.survival import Survival
from triton_lora.lora.updates import WeightUpdate

# Small enough for a progress bar to move, and for Ctrl-C to be heard.
_COPY_BYTES = 64 << 20


@dataclass(frozen=True)
class _Output:
    name: str
    dtype: str
    shape: Shape
    content: WeightUpdate | StoredTensor

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * STORAGE[self.dtype].itemsize


class MergedWeights:
    """The base's tensors in the base's types and shards, with a plan's updates applied.

    With `floats`, all floating-point tensors get that type.
    """

    def __init__(self, base: Checkpoint, plan: MergePlan | None, floats: str | None = None) -> None:
        self._base = base
        self.survival = Survival()
        """Complete once the weights are written."""
        updates = {update.name: update for update in plan.updates} if plan else {}
        added = [update for name, update in updates.items() if name not in base.tensors]
        # transformers 4 ignores a head if the other tensors have the names of a bare model.
        prefix = plan.missing_prefix if plan and added else ""

        shards: dict[Path, list[_Output]] = defaultdict(list)
        for name, tensor in base.tensors.items():
            dtype = floats if floats and tensor.dtype in FLOAT_TYPES else tensor.dtype
            kept = tensor if dtype == tensor.dtype else WeightUpdate(name, tensor.shape, name)
            content = updates.get(name, kept)
            is_outside = "lm_head" in name or (is_head(name) and "pooler" not in name)
            full_name = name if is_outside else prefix + name
            shards[tensor.path].append(_Output(full_name, dtype, content.shape, content))
        self._shards = list(shards.values())
        weights = [tensor for tensor in base.tensors.values() if tensor.dtype in FLOAT_TYPES]
        for update in added:
            dtype = floats or max(weights, key=lambda tensor: tensor.nbytes).dtype
            self._shards[-1].append(_Output(update.name, dtype, update.shape, update))
        for shard in self._shards:
            # Wide types first, so that every tensor starts at a multiple of its element's size.
            shard.sort(key=lambda output: -STORAGE[output.dtype].itemsize)

    @property
    def nbytes(self) -> int:
        return sum(output.nbytes for shard in self._shards for output in shard)

    def write(self, folder: Path, advance: Callable[[int], None]) -> None:
        """Writes the shards, and calls `advance` with the size of each piece written."""
        is_diffusers = "_class_name" in self._base.config
        stem, count = "diffusion_pytorch_model" if is_diffusers else "model", len(self._shards)
        weight_map = {}
        for number, shard in enumerate(self._shards, 1):
            part = f"-{number:05}-of-{count:05}" if count > 1 else ""
            path = folder / f"{stem}{part}.safetensors"
            with path.open("wb") as file:
                file.write(header_for((out.name, out.dtype, out.shape) for out in shard))
                for output in shard:
                    weight_map[output.name] = path.name
                    for written in self._write_tensor(output, file):
                        advance(written)
        if count > 1:
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
            (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _write_tensor(self, output: _Output, file: BinaryIO) -> Iterator[int]:
        content = output.content
        if isinstance(content, WeightUpdate):
            read_base = self._base.tensors[content.source].rows if content.source else None
            for block in self.survival.blocks(content, read_base, output.dtype):
                yield file.write(encode(block, output.dtype, output.name).data)
        elif content.strides is None and not isinstance(content, FourBitTensor):
            yield from _copy(content, file)
        else:
            for start, stop in row_ranges(content.shape):
                yield file.write(content.stored_rows(start, stop).data)


def _copy(tensor: StoredTensor, file: BinaryIO) -> Iterator[int]:
    file.flush()
    with tensor.path.open("rb", buffering=0) as source:
        offset, end = tensor.offset, tensor.offset + tensor.nbytes
        while offset < end:
            copied = _copy_range(source, offset, min(end - offset, _COPY_BYTES), file)
            if not copied:
                raise OSError(f"{tensor.path} became shorter while {tensor.name} was being read")
            offset += copied
            yield copied


def _copy_range(source: BinaryIO, offset: int, count: int, file: BinaryIO) -> int:
    try:
        return os.sendfile(file.fileno(), source.fileno(), offset, count)
    except (AttributeError, OSError):
        # Only Linux copies between files in the kernel. A real fault, such as a full disk, recurs.
        source.seek(offset)
        written = file.write(source.read(min(count, 1 << 20)))
        file.flush()
        return written
