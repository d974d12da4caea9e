"""Tells by name which of a folder's files is the adapter, for Jobs and local commands alike.

A source's digest covers the answer, so a change here gives existing sources a new identity.
"""

import re
from collections.abc import Iterable

WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".nemo")
PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
USUAL_WEIGHTS = (*PEFT_WEIGHTS, "pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
TEXT_ENCODER_ENDING = ".text_encoder.pt"
"""cloneofsimo's trainer saves the text encoder's part under the UNet's name, with this ending."""
TWIN_ENDINGS = (TEXT_ENCODER_ENDING, ".ti.pt", "_emb.safetensors")
"""A twin has an adapter's stem and one of these endings, and belongs to that adapter."""
CHECKPOINT_FOLDER = r"(?:checkpoint|epoch|step)[-_](?P<step>[0-9]{1,18})"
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
