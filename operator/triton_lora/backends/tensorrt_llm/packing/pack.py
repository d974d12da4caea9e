"""Packs an adapter into the two tensors that TensorRT-LLM takes with a request, or refuses it.

The runtime checks little more than that a row is wide enough, and NVIDIA's converter drops what it
does not know. So a wrong adapter would load, and only answer worse.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from triton_lora.api.recipe import Precision
from triton_lora.backends.tensorrt_llm.files import LORA_CONFIG_FILE, LORA_WEIGHTS_FILE
from triton_lora.builder.llm.decoder import EMBEDDING, HEAD
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex, Checkpoint
from triton_lora.lora.deltas import LowRank
from triton_lora.lora.formats.dtypes import STORAGE, STORED_AS, Floats, encode
from triton_lora.lora.formats.tensors import row_ranges
from triton_lora.lora.plan import MergePlan, require_nothing_kept
from triton_lora.lora.updates import WeightUpdate

# TensorRT-LLM's id and name, by transformers' name. Its mlp_gate really is up_proj.
MODULES = {
    "qkv_proj": (0, "attn_qkv"),
    "q_proj": (1, "attn_q"),
    "k_proj": (2, "attn_k"),
    "v_proj": (3, "attn_v"),
    "o_proj": (4, "attn_dense"),
    "gate_proj": (5, "mlp_h_to_4h"),
    "down_proj": (6, "mlp_4h_to_h"),
    "up_proj": (7, "mlp_gate"),
}
# An engine applies q, k and v together or not at all. Its fused MLP does the same with its two.
_TOGETHER = ({"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"})
_PLACE = re.compile(r"(?:model\.)?layers\.(?P<layer>[0-9]+)\.(?:self_attn|mlp)\.(?P<module>\w+)")
_EXPERTS = re.compile(r"expert|moe|router|\.mlp\.gate$")
if TYPE_CHECKING:
    from triton_lora.builder.bases import Base

# A JSON number holds no more.
_LARGEST_TASK_ID = (1 << 53) - 1
# NumPy has no bfloat16, and NVIDIA's converter writes it as two opaque bytes.
_NPY_TYPES: dict[Precision, str] = {"fp32": "<f4", "fp16": "<f2", "bf16": "|V2"}


@dataclass(frozen=True)
class RuntimeLimits:
    """What an engine was built to take. None stands for any."""

    max_rank: int | None = None
    modules: tuple[str, ...] | None = None
    """In TensorRT-LLM's names."""
    tensor_parallelism: int = 1
    ignored: tuple[str, ...] = ()
    """Modules whose rows the runtime takes, and the engine then leaves out without a word."""


@dataclass(frozen=True)
class Row:
    """One module of one layer."""

    name: str
    layer: int
    module: str
    delta: LowRank
    scale: float

    @property
    def module_id(self) -> int:
        return MODULES[self.module][0]

    @property
    def width(self) -> int:
        return self.delta.rank * sum(self.delta.shape)

    def factors(self) -> tuple[Floats, Floats]:
        """Returns A as [r, in], and B as [out, r]. B carries the scale."""
        with np.errstate(over="ignore"):
            return self.delta.down.read(), self.delta.up.read() * np.float32(self.scale)


def engine_modules(modules: Iterable[str]) -> tuple[str, ...]:
    """Returns the modules that an engine must be built with in order to apply these."""
    names = set(modules)
    names = names.union(*(group for group in _TOGETHER if names & group))
    return tuple(name for module, (_, name) in MODULES.items() if module in names)


def runtime_rows(
    plan: MergePlan, base: BaseIndex, limits: RuntimeLimits, weights: Callable[[], Checkpoint]
) -> list[Row]:
    """Returns the rows by layer and module id. Only saved whole tensors need `weights`."""
    if "vocab_size" in plan.config_changes:
        raise use_merged("The adapter changes the size of the vocabulary", base)
    rows = []
    for update in plan.updates:
        if update.tokens:
            raise use_merged(f"The adapter trains some tokens' rows of {update.name}", base)
        if update.magnitude:
            raise use_merged(f"{update.name} has a DoRA magnitude, which would be ignored", base)
        if update.delta is None:
            continue
        try:
            row = _row(update, base)
            _require_within(row, base, limits)
        except Refusal:
            if not update.delta.is_zero():
                raise
        else:
            rows.append(row)
    for update in plan.updates:
        _require_unchanged(update, base, weights)
    if all(row.delta.is_zero() or not row.scale for row in rows):
        raise Refusal(
            "AdapterHasNoEffect",
            "The adapter would change nothing: all its updates are zero. "
            "Check that it was trained, and that the scale is not 0.",
        )
    return sorted(rows, key=lambda row: (row.layer, row.module_id))


def use_merged(cause: str, base: BaseIndex, instead: str = "") -> Refusal:
    where = ", with the Hugging Face model as the base" if base.engine else ""
    return Refusal(
        "NeedsMerging",
        f"{cause}. TensorRT-LLM cannot apply that at run time: {instead and f'{instead}, or '}"
        f"use Merged mode or `triton-lora merge`{where}.",
    )


def _row(update: WeightUpdate, base: BaseIndex) -> Row:
    delta, (path, _, kind) = update.delta, update.name.rpartition(".")
    place = _PLACE.fullmatch(path)
    if kind == "bias":
        cause = f"The adapter adds to the bias {update.name}"
    elif _EXPERTS.search(path):
        cause = f"{path} belongs to a mixture of experts"
    elif path.endswith("gate_up_proj"):
        cause = f"{path} is fused, and NVIDIA's two loaders disagree on the order of its halves"
    elif not place or place["module"] not in MODULES:
        cause = f"The adapter changes {path}, which is not one of a layer's {', '.join(MODULES)}"
    elif place["module"] == "up_proj" and _gate_of(update.name) not in base.tensors:
        cause = f"{path} has no gate_proj beside it, so the engine knows it by another id"
    elif not isinstance(delta, LowRank) or delta.core or delta.transposed or len(delta.shape) != 2:
        cause = f"{path} is changed by LoHa, LoKr or something else that is not plain LoRA"
    else:
        return Row(update.name, int(place["layer"]), place["module"], delta, update.scale)
    raise use_merged(cause, base)


def _gate_of(name: str) -> str:
    return name.replace(".up_proj.", ".gate_proj.")


def _require_within(row: Row, base: BaseIndex, limits: RuntimeLimits) -> None:
    path, rank = row.name.removesuffix(".weight"), row.delta.rank
    outputs, inputs = row.delta.shape
    own_name, gpus = MODULES[row.module][1], limits.tensor_parallelism
    kv_heads = base.config.get("num_key_value_heads") or base.config.get("num_attention_heads")
    if rank > min(inputs, outputs):
        raise use_merged(f"{path} has rank {rank}, above its width of {min(inputs, outputs)}", base)
    if row.module == "o_proj" and inputs != outputs:
        cause = f"{path} takes {inputs} values, and the runtime assumes the hidden size, {outputs}"
        raise use_merged(cause, base)
    if row.module == "qkv_proj" and gpus > 1:
        raise use_merged(f"{path} is fused, and would be split wrongly over {gpus} GPUs", base)
    # The engine then repeats these heads, and the runtime expects rows that are repeated too.
    if row.module in ("k_proj", "v_proj") and isinstance(kv_heads, int) and gpus > kv_heads:
        raise use_merged(f"{path} has {kv_heads} heads, to be split over {gpus} GPUs", base)
    if limits.modules is not None and own_name not in limits.modules:
        fix = f"add {row.module} to engine.lora.targetModules"
        if base.engine:
            fix = f"build the engine with {own_name} in --lora_target_modules"
        raise use_merged(f"The adapter changes {path}, which the engine does not enable", base, fix)
    if own_name in limits.ignored:
        cause = f"The adapter changes {path}, which this engine's fused MLP would ignore"
        fix = "build it with both mlp_h_to_4h and mlp_gate, and without mlp_gate_up"
        raise use_merged(cause, base, fix)
    if limits.max_rank is not None and rank > limits.max_rank:
        setting = "the engine's --max_lora_rank" if base.engine else "engine.lora.maxRank"
        cause = f"{path} has rank {rank}, and the engine takes at most {limits.max_rank}"
        raise use_merged(cause, base, f"raise {setting}")


def _require_unchanged(
    update: WeightUpdate, base: BaseIndex, weights: Callable[[], Checkpoint]
) -> None:
    """Refuses a saved tensor that differs from the base's. PEFT often saves untrained ones."""
    if (saved := update.replacement) is None:
        return
    if base.engine:
        raise use_merged(f"The adapter replaces {update.name}", base)
    is_tied_head = update.name == HEAD and HEAD not in base.tensors
    name = EMBEDDING if is_tied_head else update.name
    if name in base.tensors and base.tensors[name].shape == saved.shape:
        original, ranges = weights().tensors[name], row_ranges(saved.shape)
        if all(np.array_equal(original.rows(*rows), saved.rows(*rows)) for rows in ranges):
            return
    how = "a trained bias" if name.endswith(".bias") else "a trained copy, as modules_to_save does"
    raise use_merged(f"The adapter replaces {update.name} with {how}", base)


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
