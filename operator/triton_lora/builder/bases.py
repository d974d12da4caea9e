"""A base model, whether it is a checkpoint or an engine, and whether it is here or in the store."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from triton_lora.api.recipe import Backend
from triton_lora.backends.tensorrt_llm.engine.prebuilt import (
    Engine,
    parse_engine,
    read_engine_index,
)
from triton_lora.backends.tensorrt_llm.files import ENGINE_FOLDER
from triton_lora.backends.tensorrt_llm.packing.pack import Pack, pack_adapter
from triton_lora.backends.tensorrt_llm.precision import require_16_bit_engine
from triton_lora.builder.detection import require_servable
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import (
    BaseIndex,
    Checkpoint,
    holds_engine,
    open_checkpoint,
    quantised_refusal,
    read_base_index,
)
from triton_lora.lora.base.quantised import read_quantised_index
from triton_lora.lora.plan import MergePlan


@dataclass(frozen=True)
class Base:
    index: BaseIndex
    folder: Callable[[], Path]
    """All its files, which may have to be downloaded first."""
    settings: Callable[[], Path]
    """A folder that has at least the small JSON files, the tokenizer among them."""
    checkpoint: Callable[[], Checkpoint]

    @cached_property
    def engine(self) -> Engine | None:
        return parse_engine(self.index.engine) if self.index.engine else None

    def require_usable(self) -> None:
        """Refuses a base that no backend could serve."""
        if self.engine:
            # It loads tokenizers, which `merge` and `pack` do without.
            from triton_lora.backends.tensorrt_llm.fit import require_text

            require_text(self)
        else:
            require_servable(self.index)

    def require_checkpoint(self, backend: Backend | None) -> None:
        if self.index.engine:
            raise Refusal(
                "BaseIsEngine",
                f"The base is a TensorRT-LLM engine, which {backend} cannot run. Set the "
                "backend to tensorrt-llm, or name the Hugging Face model as the base.",
            )

    def require_unquantised(self) -> None:
        if self.index.quantised:
            raise quantised_refusal("its config has a quantization_config")

    def pack_for_engine(self, plan: MergePlan) -> Pack:
        """Packs an adapter within the limits of the engine that this base is."""
        assert self.engine
        require_16_bit_engine(self.engine.precision)
        return pack_adapter(plan, self, self.engine.require_lora(), self.engine.precision)


def open_base(folder: Path) -> Base:
    """Opens the folder that `fetch` or `local_copy` gave."""
    if holds_engine(folder):
        index = read_engine_index(folder / ENGINE_FOLDER)
    else:
        index = read_quantised_index(folder) or read_base_index(folder)
    return Base(index, lambda: folder, lambda: folder, cache(lambda: open_checkpoint(folder)))
