"""Splits a tensor's key into the component, the module, and the tensor's role in that module."""

import re
from typing import NamedTuple

_FLAT_PREFIXES = {
    "lora_unet__": "unet",
    "lora_unet_": "unet",
    "lora_transformer_": "transformer",
    "lora_te_": "text_encoder",
    "lora_te1_": "text_encoder",
    "lora_te2_": "text_encoder_2",
    "lora_te3_": "text_encoder_3",
    "lycoris_": None,
    "diffusion_model.": None,
    "model.diffusion_model.": None,
    "text_encoders.clip_l.transformer.": "text_encoder",
    "text_encoders.clip_g.transformer.": "text_encoder_2",
    "text_encoders.t5xxl.transformer.": "text_encoder_3",
}
_COMPONENT = re.compile(r"(unet|transformer|text_encoder(?:_[23])?)\.(.+)")

# What torch.compile, FSDP, activation checkpointing and PEFT put into a module's path.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|_(?:fsdp|checkpoint)_wrapped_module|base_layer|token_adapter)\."
)
# What DistributedDataParallel, TRL's value head, sentence-transformers and DiffSynth put first.
_OWNERS = re.compile(r"^(?:(?:module|pretrained_model|pipe\.dit|(?:0\.)?auto_model)\.)+")
_PEFT_ROOT = re.compile(r"^(?:base_model\.(?:model\.)?)+")
_SAVED_MODULE = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")
_PROCESSOR = re.compile(r"\.processor\.(\w+)_lora\.")
_XLABS = re.compile(r"((?:double|single)_blocks\.[0-9]+\.processor\.\w+)\.(down|up)\.weight$")
_ORDERED = re.compile(r"(?:(unet|text_encoder):)?([0-9]{1,6}):(up|down)")
_INNER_WRAPPERS = re.compile(r"(?:\.base_layer)+(?=\.lora_[AB]\.)")
_TEXT_PROCESSOR = re.compile(r"\.self_attn\.to_(q|k|v|out)_lora\.")

# A raw state dict still has the adapter's name in its keys: `lora_A.default.weight`.
_NAME = r"(?:\.[^.]+)?"
_ROLES = {
    "down": rf"lora_A{_NAME}\.weight|lora[._]down\.weight|lora_linear_layer\.down\.weight",
    "up": rf"lora_B{_NAME}\.weight|lora[._]up\.weight|lora_linear_layer\.up\.weight",
    "core": r"lora_mid\.weight",
    "up_bias": rf"lora_B{_NAME}\.bias",
    "embedding_down": rf"lora_embedding_A{_NAME}",
    "embedding_up": rf"lora_embedding_B{_NAME}",
    "magnitude": rf"lora_magnitude_vector{_NAME}(?:\.weight)?",
    "tokens": rf"trainable_tokens_delta{_NAME}",
    "alpha": r"(?:lora\.(?:down\.weight\.)?)?alpha",
    "difference": r"diff|w_norm",
    "bias_difference": r"diff_b|b_norm",
    "lycoris": r"dora_scale|hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t2)",
}
_ROLE = re.compile(
    r"(?P<module>.+?)\.(?:" + "|".join(f"(?P<{r}>{p})" for r, p in _ROLES.items()) + ")"
)
# Trainers that the end of a key identifies.
_ENDINGS = {
    "loralib": {"lora_A": "down", "lora_B": "up"},
    "mlx": {"lora_a": "down", "lora_b": "up", "m": "magnitude"},
    "torchtune": {"lora_a.weight": "down", "lora_b.weight": "up", "magnitude": "magnitude"},
}
_NEMO = re.compile(r"(.+\.adapter_layer\..+)\.linear_(in|out)\.weight")


class Key(NamedTuple):
    component: str | None
    path: str
    """The module's path. For a tensor with no role, the whole name of the parameter."""
    role: str | None
    layout: str
    flat: bool = False
    """The path may have underscores for dots, as kohya and LyCORIS write it."""
    saved_module: bool = False
    """The key itself says that it is from one of PEFT's `modules_to_save`."""
    nesting: int = 0
    """The depth of PEFT's wrapper. PEFT nests one wrapper for each adapted parameter."""


def parse_key(key: str, *, from_peft: bool = False) -> Key:
    """Parses a key. With `from_peft`, `transformer.` is part of the module's path, as in GPT-2."""
    if match := _ORDERED.fullmatch(key):
        return Key(match[1], match[2], match[3], "cloneofsimo")
    if match := _NEMO.fullmatch(key):
        return Key(None, match[1], "down" if match[2] == "in" else "up", "nemo")
    if match := _XLABS.search(key):
        return Key("transformer", match[1], match[2], "xlabs")
    for prefix, component in _FLAT_PREFIXES.items():
        if key.startswith(prefix):
            path, role = _split_role(key.removeprefix(prefix))
            layout = "lycoris" if prefix == "lycoris_" else "kohya"
            return Key(component, path, role, layout, flat=True)

    component, layout = None, "diffusers"
    name = _OWNERS.sub("", _WRAPPERS.sub("", key))
    if ending := _own_ending(name):
        return ending
    if (match := _COMPONENT.fullmatch(name)) and not (from_peft and match[1] == "transformer"):
        component, name = match.groups()
    name, rooted = _PEFT_ROOT.subn("", name)
    if rooted and component is None:
        layout = "peft"
    name, saved = _SAVED_MODULE.subn("", _OWNERS.sub("", name))
    current = _PROCESSOR.sub(r".\1.lora.", name)
    if current != name:
        current, layout = current.replace(".to_out.lora.", ".to_out.0.lora."), "diffusers-early"
    current = _TEXT_PROCESSOR.sub(r".self_attn.\1_proj.lora.", current)
    nesting = match[0].count(".") if (match := _INNER_WRAPPERS.search(key)) else 0
    return Key(component, *_split_role(current), layout, saved_module=bool(saved), nesting=nesting)


def _own_ending(name: str) -> Key | None:
    for layout, roles in _ENDINGS.items():
        for ending, role in roles.items():
            if name.endswith(f".{ending}"):
                path, component = name.removesuffix(f".{ending}"), None
                if (match := _COMPONENT.fullmatch(path)) and match[1] != "transformer":
                    component, path = match.groups()
                return Key(component, _PEFT_ROOT.sub("", path), role, layout)
    return None


def _split_role(name: str) -> tuple[str, str | None]:
    match = _ROLE.fullmatch(name)
    if match is None:
        return name, None
    return match["module"], match["lycoris"] or match.lastgroup
