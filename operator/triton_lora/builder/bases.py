"""A base model, whether it is a checkpoint or an engine, and whether it is here or in the store."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from triton_lora.backends.tensorrt_llm.engine.prebuilt import (
    Engine,
    parse_engine,
    read_engine_index,
)
from triton_lora.backends.tensorrt_llm.files import ENGINE_FOLDER
from triton_lora.lora.base.checkpoint import (
    BaseIndex,
    Checkpoint,
    holds_engine,
    open_checkpoint,
    read_base_index,
)


@dataclass(frozen=True)
class Base:
    index: BaseIndex
    folder: Callable[[], Path]
    """All its files, which may have to be downloaded first."""
    settings: Callable[[], Path]
    """A folder that has at least the small JSON files, the tokenizer among them."""
    on_demand: Callable[[], Checkpoint] | None = None
    """Gives the checkpoint without its folder, where only single tensors will be read."""

    @cached_property
    def engine(self) -> Engine | None:
        return parse_engine(self.index.engine) if self.index.engine else None

    def checkpoint(self) -> Checkpoint:
        return self._checkpoint

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return self.on_demand() if self.on_demand else open_checkpoint(self.folder())


def open_base(folder: Path) -> Base:
    """`folder` is as `fetch` or `local_copy` gives it."""
    is_engine = holds_engine(folder)
    index = read_engine_index(folder / ENGINE_FOLDER) if is_engine else read_base_index(folder)
    return Base(index, lambda: folder, lambda: folder)
