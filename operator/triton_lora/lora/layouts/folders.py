"""Finds an adapter's weights and config among all that a trainer or an archive left in a folder.

Jobs choose files by the same names, and a source's digest covers their choice. So a change to the
names gives existing sources a new identity.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, get_args

from triton_lora.api.model import Json
from triton_lora.api.recipe import Component
from triton_lora.errors import Refusal
from triton_lora.lora.formats.files import parse_json, read_json
from triton_lora.lora.formats.tensors import NEMO_CONFIG, TensorFile
from triton_lora.lora.layouts.factors import corrupt
from triton_lora.lora.layouts.keys import parse_key
from triton_lora.lora.layouts.peft_config import PeftConfig, parse_peft_config
from triton_lora.lora.layouts.saves import choose_saves

WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".nemo")
PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
COMPONENT_WEIGHTS = tuple(f"{part}/{name}" for part in get_args(Component) for name in PEFT_WEIGHTS)
USUAL_WEIGHTS = (*PEFT_WEIGHTS, "pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
TEXT_ENCODER_ENDING = ".text_encoder.pt"
"""cloneofsimo's trainer saves the text encoder's part under the UNet's name, with this ending."""
TWIN_ENDINGS = (TEXT_ENCODER_ENDING, ".ti.pt", "_emb.safetensors")
"""A twin has an adapter's stem and one of these endings, and belongs to that adapter."""
EMBEDDING = re.compile(
    r"(_emb|\.ti|(?P<certain>learned_embeds[-\w]*))\.(safetensors|bin|pt)$|embeddings\.pti$"
)
"""A textual inversion. An adapter for an embedding model may end in `_emb` too."""
WHOLE_MODEL = re.compile(
    r"((diffusion_)?pytorch_model(_fsdp)?|(ft-|hf_|meta_)?model|consolidated|merged(_model)?)"
    r"(\.(fp32|fp16|bf16))?([-_.][0-9]+)*(?P<shard>-of-[0-9]+)?(\.(fp32|fp16|bf16))?\.\w+"
)
"""What libraries call a whole model. Some trainers save an adapter or a head under these too."""
TRAINED_STATE = (
    "mm_projector.bin",
    "non_lora_trainables.bin",
    "trainable_params.bin",
    "value_head.bin",
    "value_head.safetensors",
)
"""What LLaVA, LongLoRA and LLaMA-Factory train and save beside the adapter."""

_TRAINER_STATE = re.compile(
    r"(optimizer|optim|(lr_)?scheduler|(grad_|amp_)?scaler|sampler|rng(_state)?|random_states"
    r"|training_args|training_params|dl_state_dict|dataloader|custom_checkpoint"
    r"|(recipe|trainer|training|train|extra)_state)"
    r"([-_](state|dict|rank|world_size|[0-9]+))*\.\w+|.*_(optim|model)_states\.pt"
)
# As kohya (for an epoch or a step), ai-toolkit and cloneofsimo write it.
_SAVE_NUMBER = re.compile(r"(-[0-9]{6}|-step[0-9]{8}|_[0-9]{9}|_e[0-9]+_s[0-9]+)$")
_MLX_CHECKPOINT = re.compile(r"^[0-9]{7,}_(?=adapters$)")
PEFT_CONFIG = "adapter_config.json"
_MAX_DEPTH = 4
_HEADER_CONFIG = "lora_adapter_metadata"
_LAYOUTS_WITH_CONFIG = ("peft", "mlx", "torchtune")


def is_clutter(name: str) -> bool:
    """Whether a path is hidden, like a store's private folder, or was added by macOS."""
    return any(part[:1] in ("", ".") or part == "__MACOSX" for part in name.split("/"))


def is_weights(name: str) -> bool:
    if (embedding := EMBEDDING.search(name)) and embedding["certain"]:
        return False
    return name.lower().endswith(WEIGHTS_SUFFIXES) and not _TRAINER_STATE.fullmatch(name)


def stem_of(name: str) -> str:
    """Returns the name without its suffix, or without one of the TWIN_ENDINGS."""
    ending = next((ending for ending in TWIN_ENDINGS if name.endswith(ending)), None)
    return name.removesuffix(ending) if ending else name.rpartition(".")[0]


def run_of(name: str) -> str:
    """Returns the stem that all saves of a run share. Trainers number all but the last."""
    return _MLX_CHECKPOINT.sub("", _SAVE_NUMBER.sub("", stem_of(name)))


def adapter_weights(names: Iterable[str]) -> list[str]:
    """Returns the adapter's file among those of one folder, or several if it is ambiguous."""
    stems = {name: name.rpartition(".")[0] for name in sorted(names) if is_weights(name)}
    if usual := [name for name in USUAL_WEIGHTS if name in stems]:
        return usual[:1]
    # A pickle beside a safetensors file of the same name is the same weights again.
    found = [
        n for n in stems if n.endswith(".safetensors") or f"{stems[n]}.safetensors" not in stems
    ]
    found = [name for name in found if not _goes_with_an_adapter(name)] or found
    found = [name for name in found if not WHOLE_MODEL.fullmatch(name)] or found
    runs = set(map(run_of, found))
    return ([name for name in found if stems[name] in runs] or found) if len(runs) == 1 else found


def _goes_with_an_adapter(name: str) -> bool:
    return bool(EMBEDDING.search(name)) or name in TRAINED_STATE or name.endswith(TWIN_ENDINGS)


class AdapterFile(NamedTuple):
    weights: Path
    component: str | None = None
    """Set if each component has a PEFT folder of its own."""


def find_adapter(path: Path) -> list[AdapterFile]:
    if not path.exists():
        raise Refusal("AdapterNotFound", f"{path} does not exist. Name a file or a folder.")
    if not path.is_dir() and path.name != PEFT_CONFIG:
        return [AdapterFile(path)]
    top = path if path.is_dir() else path.parent
    found = dict(_outermost_weights(top, "", _MAX_DEPTH))
    if saves := choose_saves(list(found), _several):
        return [AdapterFile(_only(top / name, found[name]), part) for name, part in saves.items()]
    raise Refusal(
        "AdapterNotFound",
        f"The adapter's folder has no weights. It needs {USUAL_WEIGHTS[0]}, {USUAL_WEIGHTS[2]}, "
        f"or one file that ends in {', '.join(WEIGHTS_SUFFIXES)}.",
    )


def _outermost_weights(top: Path, name: str, depth: int) -> Iterator[tuple[str, list[str]]]:
    """Yields each outermost folder that holds weights, with its `adapter_weights`."""
    folder = top / name
    try:
        # Only root may list the lost+found of an ext4 volume.
        entries = [p for p in folder.iterdir() if not is_clutter(p.name) and p.name != "lost+found"]
    except OSError as error:
        raise Refusal(
            "AdapterNotFound", f"{folder} cannot be listed ({error.strerror}). Give read access."
        ) from error
    if weights := adapter_weights(entry.name for entry in entries if not entry.is_dir()):
        yield name, weights
    elif depth:
        for entry in sorted(filter(Path.is_dir, entries)):
            yield from _outermost_weights(top, f"{name}{entry.name}/", depth - 1)


def _only(folder: Path, weights: list[str]) -> Path:
    if len(weights) > 1:
        raise _several(weights)
    if nested := next((name for name in COMPONENT_WEIGHTS if (folder / name).exists()), None):
        raise Refusal(
            "AmbiguousAdapter",
            f"The folder holds {weights[0]}, and more weights in {nested}. "
            "Give each component a folder of its own, such as unet/.",
        )
    return folder / weights[0]


def _several(names: list[str]) -> Refusal:
    listed = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
    return Refusal(
        "AmbiguousAdapter", f"The folder holds several adapters: {listed}. Name one of them."
    )


def config_of_file(weights: Path, contents: TensorFile, named: Path) -> PeftConfig | None:
    """Returns the config that describes a weights file, not one for another adapter nearby."""
    if in_archive := contents.metadata.get(NEMO_CONFIG):
        label = "NeMo's model_config.yaml"
        return parse_peft_config(parse_json(in_archive, label, "CorruptAdapter"), label)
    path = weights.with_name(PEFT_CONFIG)
    if not path.exists():
        return None
    # Fetching renames the chosen file to PEFT's name, so a file chosen from a local folder must be
    # treated as if it had that name.
    is_the_folders = weights != named or weights.stem == "adapter_model"
    may_own = is_the_folders and _HEADER_CONFIG not in contents.metadata
    keys = {name: parse_key(name) for name in contents.tensors}
    if not any(
        key.layout in _LAYOUTS_WITH_CONFIG
        or (may_own and key.layout != "cloneofsimo" and (not key.flat or ".lora_A." in name))
        for name, key in keys.items()
    ):
        return None
    fields = read_json(path, "CorruptAdapter")
    if "lora_parameters" in fields:
        fields = _from_mlx(fields)
    return parse_peft_config(fields, PEFT_CONFIG)


def config_in_header(contents: TensorFile, component: str | None) -> PeftConfig | None:
    label = f"The header's {_HEADER_CONFIG}"
    fields = parse_json(contents.metadata.get(_HEADER_CONFIG, "{}"), label, "CorruptAdapter")
    prefix = f"{component}."
    own: Json = {k.removeprefix(prefix): v for k, v in fields.items() if k.startswith(prefix)}
    own = own or {name: value for name, value in fields.items() if "." not in name}
    return parse_peft_config(own, label) if own else None


def _from_mlx(fields: Json) -> Json:
    """Converts mlx-lm's config to PEFT's fields. Its `scale` is PEFT's alpha over the rank."""
    match fields.get("lora_parameters"):
        case {"rank": int(rank), "scale": int(scale) | float(scale), **others} if rank > 0:
            pass
        case _:
            raise corrupt("mlx-lm's adapter_config.json has no rank and scale in lora_parameters")
    # Until June 2024 the scale was multiplied by alpha over the rank. Since then alpha is ignored.
    alpha = others.get("alpha", rank) if "lora_layers" in fields else rank
    if alpha != rank and ("use_dora" in fields or not isinstance(alpha, int | float)):
        raise Refusal(
            "UnsupportedAdapter",
            "adapter_config.json has both alpha and scale, and does not tell if its release of "
            "mlx-lm used alpha. Remove alpha. If the release is from before June 2024, also "
            "multiply scale by alpha over the rank.",
        )
    is_dora = fields.get("fine_tune_type") == "dora" or fields.get("use_dora") is True
    return {"r": rank, "lora_alpha": scale * alpha, "use_dora": is_dora}
