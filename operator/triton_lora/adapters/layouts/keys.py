"""Splits a tensor's key into the component, the module, and the tensor's role in that module."""

import re
from typing import NamedTuple

_FLAT_PREFIXES = {
    "lora_unet_": "unet",
    "lora_transformer_": "transformer",
    "lora_te_": "text_encoder",
    "lora_te1_": "text_encoder",
    "lora_te2_": "text_encoder_2",
    "lora_te3_": "text_encoder_3",
    "lycoris_": None,
    "diffusion_model.": None,
}
_COMPONENT = re.compile(r"(unet|transformer|text_encoder(?:_[23])?)\.(.+)")

# What torch.compile, FSDP, activation checkpointing and PEFT put into a module's path.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|_(?:fsdp|checkpoint)_wrapped_module|base_layer|token_adapter)\."
)
# What DistributedDataParallel, TRL's value head and sentence-transformers put before it.
_OWNERS = re.compile(r"^(?:(?:module|pretrained_model|(?:0\.)?auto_model)\.)+")
_PEFT_ROOT = re.compile(r"^(?:base_model\.(?:model\.)?)+")
_SAVED_MODULE = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")
_PROCESSOR = re.compile(r"\.processor\.(\w+)_lora\.")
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
    "lycoris": r"dora_scale|hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t2)",
}
_ROLE = re.compile(
    r"(?P<module>.+?)\.(?:" + "|".join(f"(?P<{r}>{p})" for r, p in _ROLES.items()) + ")"
)


class Key(NamedTuple):
    component: str | None
    path: str
    """The module's path. For a tensor with no role, the whole name of the parameter."""
    role: str | None
    layout: str
    flat: bool = False
    """The path has underscores for dots, as kohya and LyCORIS write it."""
    saved_module: bool = False
    """The key itself says that it is from one of PEFT's `modules_to_save`."""


def parse_key(key: str, *, from_peft: bool = False) -> Key:
    """In PEFT's own files, `transformer.` starts a module's path, as it does in GPT-2."""
    for prefix, component in _FLAT_PREFIXES.items():
        if key.startswith(prefix):
            path, role = _split_role(key.removeprefix(prefix))
            layout = "lycoris" if prefix == "lycoris_" else "kohya"
            return Key(component, path.replace(".", "_"), role, layout, flat=True)

    component, layout = None, "diffusers"
    name = _OWNERS.sub("", _WRAPPERS.sub("", key))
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
    return Key(component, *_split_role(current), layout, saved_module=bool(saved))


def _split_role(name: str) -> tuple[str, str | None]:
    match = _ROLE.fullmatch(name)
    if match is None:
        return name, None
    return match["module"], match["lycoris"] or match.lastgroup
