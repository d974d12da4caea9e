"""Reads an adapter of any layout, and makes the checks that need no base."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from triton_lora.errors import Refusal
from triton_lora.lora.deltas import Delta, Dense, LowRank
from triton_lora.lora.formats.dtypes import FLOAT_TYPES
from triton_lora.lora.formats.files import open_weights
from triton_lora.lora.formats.tensors import NEMO_CONFIG, StoredTensor, TensorFile
from triton_lora.lora.layouts.embeddings import (
    TOKEN_EMBEDDING,
    Embedding,
    new_rows,
    split_embeddings,
)
from triton_lora.lora.layouts.factors import (
    corrupt,
    disagrees,
    merged_parts,
    read_delta,
    read_mlx_delta,
)
from triton_lora.lora.layouts.folders import (
    PEFT_WEIGHTS,
    AdapterFile,
    config_in_header,
    config_of_file,
    find_adapter,
)
from triton_lora.lora.layouts.keys import Key, parse_key
from triton_lora.lora.layouts.peft_config import PeftConfig

# Layouts whose factors or names have another meaning than in PEFT.
_UNLIKE_PEFT = ("cloneofsimo", "loralib", "mlx", "nemo", "torchtune")
# A file that mixes layouts is reported as the first of them in this order.
_LAYOUTS = (*_UNLIKE_PEFT, "lycoris", "kohya", "xlabs", "diffusers-early", "peft", "diffusers")
_TRANSFORMER_BLOCK = re.compile(
    r"((double|single|joint|vace|(single_)?transformer)_)?blocks[._][0-9]"
)
_SAVED_COPY = re.compile(r"\.modules_to_save\.[^.]+\.")
# Why the alpha can be missing. In these layouts it rarely equals the rank, so we do not guess.
_ALPHA_FROM = {
    "loralib": "loralib does not save it",
    "mlx": "mlx-lm's adapter_config.json is missing, whose scale times the rank is the alpha",
    "nemo": "these weights are outside the .nemo archive that has NeMo's config",
    "torchtune": "torchtune's adapter_config.json is missing",
}
# Integer buffers that PEFT saves along with a module. They are not learnt.
_COUNTERS = (".num_batches_tracked", ".position_ids")


@dataclass(frozen=True)
class AdaptedModule:
    path: str
    flat: bool
    key: str
    """The key of one of its tensors, for messages."""
    delta: Delta
    rank: int | None = None
    alpha: float | None = None
    """None if the trainer did not save it."""
    bias: StoredTensor | None = None
    magnitude: StoredTensor | None = None
    dora_scale: StoredTensor | None = None
    parameter: str = "weight"
    """Which of the module's tensors changes."""
    magnitude_axis: int | None = None
    """The axis that DoRA normalises, if it is not the output axis as in PEFT."""
    nesting: int = 0
    """The depth of PEFT's wrapper. PEFT nests one wrapper for each adapted parameter."""
    parts: int = 1
    """The number of factor pairs that a MergedLinear stacks. They are split before use."""


@dataclass(frozen=True)
class WholeTensor:
    name: str
    tensor: StoredTensor
    own_copy: bool
    """Whether PEFT trained a copy of the module, which leaves any tied tensor unchanged."""


@dataclass(frozen=True)
class Part:
    """What an adapter holds for one component. A language model's adapter has a single part."""

    component: str | None
    config: PeftConfig | None
    layout: str
    modules: list[AdaptedModule] = field(default_factory=list)
    whole_tensors: list[WholeTensor] = field(default_factory=list)
    token_rows: dict[str, StoredTensor] = field(default_factory=dict)
    new_tokens: list[str] = field(default_factory=list)
    """Tokens to append to the component's tokenizer. `token_rows` has their rows in order."""

    @property
    def first_key(self) -> str:
        keys = [module.key for module in self.modules[:1]]
        tensors = [whole.tensor for whole in self.whole_tensors] + list(self.token_rows.values())
        return next(iter(keys + [tensor.name for tensor in tensors]), "its first tensor")

    @property
    def ranks(self) -> list[int]:
        return sorted({module.rank for module in self.modules if module.rank})

    @property
    def without_alpha(self) -> list[AdaptedModule]:
        return [module for module in self.modules if module.rank and module.alpha is None]

    def require_alpha(self, given: float | None) -> None:
        if (unsaved := self.without_alpha) and given is None and self.layout in _ALPHA_FROM:
            why = _ALPHA_FROM[self.layout]
            raise Refusal(
                "CorruptAdapter",
                f"The alpha of {unsaved[0].key} is unknown: {why}. Give the alpha of training, "
                "with --alpha (in a manifest, alpha).",
            )


@dataclass(frozen=True)
class Adapter:
    layout: str
    """The layout's name in docs/reference/layouts.md."""
    files: list[Path]
    parts: list[Part]
    notes: list[str]
    owns_folder: bool = True
    """Whether the other files in its folder belong to it. In Downloads, for one, they do not."""
    kept_files: list[Path] = field(default_factory=list)
    """Side files with trained weights that have no place in any base, such as a value head."""


def read_adapter(path: Path, skip: Collection[str] = ()) -> Adapter:
    """Reads a file or a folder. Components in `skip` are not read, and so not checked."""
    files = find_adapter(path)
    parts, notes, layouts = [], [], set()
    owns_folder = files[0].weights != path or path.name in PEFT_WEIGHTS
    read_from: dict[str | None, Path] = {}
    for file in files:
        if path.is_dir() and file.weights.parent != path:
            notes.append(f"Read {file.weights.relative_to(path)}.")
        contents, embeddings = split_embeddings(open_weights(file.weights, "CorruptAdapter"))
        config = config_of_file(file.weights, contents, path)
        owns_folder |= config is not None and NEMO_CONFIG not in contents.metadata
        by_component = _by_component(file, contents, config is not None)
        if _has_flux_blocks(by_component) and "text_encoder_3" in embeddings:
            embeddings["text_encoder_2"] += embeddings.pop("text_encoder_3")
        for component in dict.fromkeys([*by_component, *embeddings]):
            entries, bundled = by_component.get(component, []), embeddings.get(str(component), [])
            layouts |= {_layout_of(key) for key, _ in entries} | ({"peft"} if config else set())
            if component in skip:
                notes.append(f"Skipped {len(entries) + len(bundled)} tensors for {component}.")
                continue
            if (first := read_from.setdefault(component, file.weights)) != file.weights:
                names = " and ".join(f"{p.parent.name}/{p.name}" for p in (first, file.weights))
                raise Refusal(
                    "AmbiguousAdapter",
                    f"{names} both have keys for {component}. Save all components with one call "
                    "of save_lora_weights, or name one of the files.",
                )
            part_config = config or config_in_header(contents, component)
            parts.append(_read_part(component, part_config, entries))
            if bundled:
                notes.append(add_new_tokens(parts[-1], bundled))
    unknown = {name for part in parts if part.config for name in part.config.unknown_fields}
    if unknown:
        notes.append(f"Ignored config fields that are not known: {', '.join(sorted(unknown))}.")
    notes += [note for part in parts for note in _loralib_notes(part)]
    weights = [file.weights for file in files]
    return Adapter(_first_layout(layouts), weights, parts, notes, owns_folder)


def _loralib_notes(part: Part) -> Iterator[str]:
    if any(m.parts == 2 for m in part.modules) and not (part.config and part.config.enable_lora):
        yield (
            "loralib does not save enable_lora. Assumed that two parts of three are the query and "
            "the value; if not, give enable_lora and lora_alpha in an adapter_config.json."
        )


def add_new_tokens(part: Part, embeddings: list[Embedding]) -> str:
    """Adds the tokens of textual inversions to the part, and returns a note for the user."""
    for each in embeddings:
        check_values(each.rows)
    tokens, rows = new_rows(embeddings, part.component)
    if not part.token_rows:
        part.token_rows[TOKEN_EMBEDDING] = rows
        part.new_tokens.extend(tokens)
    # diffusers' scripts can save the same rows both in the adapter's file and next to it.
    elif not (part.new_tokens and part.token_rows[TOKEN_EMBEDDING].has_values_of(rows)):
        raise Refusal(
            "AmbiguousAdapter",
            f"The adapter has trained tokens of its own, and {rows.name} has others. "
            "Keep only those that were trained with this adapter.",
        )
    return f"The adapter adds these tokens to {part.component}: {' '.join(part.new_tokens)}."


def _first_layout(layouts: Collection[str]) -> str:
    return next((name for name in _LAYOUTS if name in layouts), "diffusers")


def _layout_of(key: Key) -> str:
    return "lycoris" if (key.role or "").startswith(("hada", "lokr", "core")) else key.layout


def _by_component(
    file: AdapterFile, contents: TensorFile, from_peft: bool
) -> dict[str | None, list[tuple[Key, StoredTensor]]]:
    if not contents.tensors:
        raise _empty(file.weights.name, "it has no tensors")
    entries = defaultdict(list)
    # In a language model, `transformer.` starts a module's path, as it does in GPT-2.
    from_peft |= any(parse_key(name).layout == "loralib" for name in contents.tensors)
    for name, tensor in contents.tensors.items():
        if _is_redundant_copy(name, contents.tensors):
            continue
        key = parse_key(name, from_peft=from_peft)
        entries[key.component or file.component].append((key, tensor))
    # Early diffusers files give the text encoder's keys a prefix, and the UNet's none.
    if None in entries and len(entries) > 1:
        entries["unet"] += entries.pop(None)
    # kohya calls every denoiser a UNet, and numbers Flux's T5 as the third text encoder, as in SD3.
    if any(_TRANSFORMER_BLOCK.match(key.path) for key, _ in entries.get("unet", [])):
        entries["transformer"] += entries.pop("unet")
    if _has_flux_blocks(entries) and "text_encoder_3" in entries:
        entries["text_encoder_2"] += entries.pop("text_encoder_3")
    return entries


def _has_flux_blocks(entries: Mapping[str | None, list[tuple[Key, StoredTensor]]]) -> bool:
    paths = (key.path for key, _ in entries.get("transformer", []))
    return any(path.startswith(("double_blocks", "single_")) for path in paths)


def _is_redundant_copy(name: str, tensors: Mapping[str, StoredTensor]) -> bool:
    """Whether it is a frozen original or a duplicate, as PEFT saves them with bias="all"."""
    if ".original_module." in name:
        trained = parse_key(name.replace(".original_module.", ".")).path
        return any(parse_key(other).path == trained for other in tensors)
    # The second copy may or may not have kept the adapter's name.
    twins = {_SAVED_COPY.sub(".", name), name.replace(".modules_to_save.", ".")} - {name}
    return any(tensors[twin].has_values_of(tensors[name]) for twin in twins if twin in tensors)


def _read_part(
    component: str | None, config: PeftConfig | None, entries: list[tuple[Key, StoredTensor]]
) -> Part:
    layouts = {_layout_of(key) for key, _ in entries if key.role not in (None, "alpha")}
    if len(layouts) > 1 and layouts & set(_UNLIKE_PEFT):
        raise Refusal(
            "AmbiguousAdapter",
            f"The adapter mixes the keys of {' and '.join(sorted(layouts))}. "
            "Save one adapter to a file, under one naming.",
        )
    layout = _first_layout(layouts)
    part = Part(component, config, "peft" if config and layout == "diffusers" else layout)
    if entries and all(key.role in (None, "alpha") for key, _ in entries):
        raise _not_lora(entries[0][1])
    modules: dict[Key, dict[str, StoredTensor]] = defaultdict(dict)
    seen: dict[tuple[str, str | None, int], StoredTensor] = {}
    for key, tensor in entries:
        nesting = key.nesting if config and config.target_parameters else 0
        if (other := seen.setdefault((key.path, key.role, nesting), tensor)) is not tensor:
            raise Refusal(
                "AmbiguousAdapter",
                f"{other.name} and {tensor.name} are for the same place. "
                "Save one adapter to a file, with save_pretrained.",
            )
        if key.role is None and key.path.endswith(_COUNTERS):
            continue
        check_values(tensor, may_be_integer=key.role == "alpha")
        if key.role == "tokens":
            part.token_rows[key.path] = tensor
        elif key.role == "bias_difference":
            module = AdaptedModule(key.path, key.flat, tensor.name, Dense(tensor), parameter="bias")
            part.modules.append(module)
        elif key.role is not None:
            place = Key(None, key.path, None, part.layout, key.flat, nesting=nesting)
            modules[place][key.role] = tensor
        elif key.flat or "lora_" in key.path:
            raise _not_lora(tensor)
        else:
            own_copy = key.saved_module or bool(config and config.saves_whole(key.path))
            part.whole_tensors.append(WholeTensor(key.path, tensor, own_copy))
    part.modules[:0] = [_read_module(place, tensors, part) for place, tensors in modules.items()]
    if part.layout == "loralib":
        _require_no_frozen_weights(part)
    return part


def _require_no_frozen_weights(part: Part) -> None:
    adapted = {f"{m.path}.{end}" for m in part.modules for end in ("weight", "conv.weight")}
    for whole in (whole for whole in part.whole_tensors if whole.name in adapted):
        raise Refusal(
            "UnsupportedAdapter",
            f"{whole.tensor.name} is saved with its own LoRA factors. loralib adds them to it in "
            "eval mode, so it may hold them already. Save lora.lora_state_dict(model) instead.",
        )


def _not_lora(tensor: StoredTensor) -> Refusal:
    return Refusal(
        "UnsupportedAdapter",
        f"{tensor.name} is not a tensor of LoRA, DoRA, LoCon, LoHa or LoKr. A whole model belongs "
        "in the base. Merge any other kind of adapter with the tool that trained it.",
    )


def check_values(
    tensor: StoredTensor,
    fix: str = "Save the adapter in fp32, fp16 or bf16.",
    *,
    may_be_integer: bool = False,
) -> None:
    """Refuses a tensor that is empty, not finite, or of the wrong type. `fix` is for the last."""
    if tensor.dtype not in FLOAT_TYPES and not (may_be_integer and tensor.dtype.startswith("I")):
        raise Refusal("UnsupportedAdapter", f"{tensor.name} is stored as {tensor.dtype}. {fix}")
    if 0 in tensor.shape:
        raise _empty(tensor.name, f"its shape is {list(tensor.shape)}")
    if not all(np.isfinite(block).all() for block in tensor.blocks()):
        raise Refusal(
            "CorruptAdapter",
            f"{tensor.name} is not finite: it holds NaN or infinity, so training diverged. "
            "Use an earlier checkpoint, or train again with a lower learning rate.",
        )


def _empty(name: str, evidence: str) -> Refusal:
    fix = "With DeepSpeed ZeRO-3 or FSDP, gather the weights before saving them."
    return Refusal("CorruptAdapter", f"{name} is empty: {evidence}. {fix}")


def _read_module(place: Key, tensors: dict[str, StoredTensor], part: Part) -> AdaptedModule:
    factors, config = dict(tensors), part.config
    saved_alpha, bias, magnitude, dora_scale = (
        factors.pop(role, None) for role in ("alpha", "up_bias", "magnitude", "dora_scale")
    )
    key = next(iter((factors or tensors).values())).name
    if not factors:
        raise corrupt(f"{key} belongs to a module that has no LoRA weights")
    if magnitude and dora_scale:
        raise corrupt(f"{dora_scale.name} is its module's second DoRA magnitude")
    is_merged_linear = part.layout == "loralib" or (config and config.enable_lora)
    delta: Delta
    rank: int | None
    if (parts := merged_parts(factors) if is_merged_linear else 1) > 1:
        delta, rank = LowRank(factors["up"], factors["down"]), factors["up"].shape[1]
    else:
        delta, rank = (read_mlx_delta if part.layout == "mlx" else read_delta)(factors)

    # cloneofsimo's trainer has no alpha: it adds the product as it is.
    alpha: float | None = rank if part.layout == "cloneofsimo" else None
    if config and config.parameters_of(place.path):
        # The factors of all experts are stacked. Only the base tells which parameter they belong
        # to.
        alpha, rank = config.lora_alpha, int(config.r or 0) or rank
    elif config and rank:
        alpha = config.alpha_of(place.path)
        # The factors of loralib's convolutions have a multiple of the rank.
        stated = config.rank_of(place.path)
        if stated and (rank % stated if part.layout == "loralib" else stated != rank):
            raise disagrees(f"{key} has rank {rank}, and the config says {stated:g}")
        if config.use_dora and not magnitude:
            raise disagrees(f"{key} has no DoRA magnitude, and the config has use_dora")
        if config.lora_bias and not bias:
            raise disagrees(f"{key} has no bias, and the config has lora_bias")
    if saved_alpha:
        values = saved_alpha.read()
        if values.size != 1:
            raise corrupt(f"{saved_alpha.name} is not a single number")
        # kohya's trainers take an alpha of 0 to mean the rank.
        alpha = values.item() or rank
    module = AdaptedModule(
        place.path, place.flat, key, delta, rank, alpha, bias, magnitude, dora_scale
    )
    return replace(module, nesting=place.nesting, parts=parts)
