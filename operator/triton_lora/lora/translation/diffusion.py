"""Translates diffusion adapters that do not use diffusers' module names.

kohya, musubi and ComfyUI keep each transformer's original names. cloneofsimo's files have none.

Qwen-Image needs no table: its original names are those of diffusers.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from triton_lora.lora.adapter import AdaptedModule
from triton_lora.lora.translation import fusing
from triton_lora.lora.translation.target import Target

Names = dict[str, str]
"""diffusers' modules by original name, with # for a block's number. Several make a fused layer."""
_ATTENTION = r"attn[12]\.to_(?:q|k|v|out\.0)"
_GEGLU = r"ff\.net\.0\.proj"
_RESNET = r"resnets\.[0-9]+\.(?:conv[12]|time_emb_proj|conv_shortcut)"
_CLIP = r"self_attn\.(?:k|v|q|out)_proj"
# The trainer's default, its extended choice, attention alone, and the text encoder's.
_CHOICES = ((_ATTENTION, _GEGLU), (_ATTENTION, _GEGLU, _RESNET), (_ATTENTION,), (_CLIP,))
# Siblings, in the order in which diffusers and transformers declare them.
_ORDER = (
    "down_blocks up_blocks mid_block attentions resnets to_q to_k to_v to_out "
    "conv1 time_emb_proj conv2 conv_shortcut k_proj v_proj q_proj out_proj"
)
# Early releases of diffusers declared the feed-forward layer between the two attentions.
_BLOCK_ORDERS = ("attn1 attn2 ff", "attn1 ff attn2")


def _blocks(theirs: str, ours: str, names: Names) -> Names:
    return {
        f"{theirs}.#.{name}": " ".join(f"{ours}.#.{each}" for each in paths.split())
        for name, paths in names.items()
    }


def _embedders(ours: str, **kinds: str) -> Names:
    return {
        f"{name}.{layer}": f"{ours}.{kind}.linear_{number}"
        for name, kind in kinds.items()
        for number, layer in enumerate(("in_layer", "out_layer"), 1)
    }


_QKV = "attn.to_q attn.to_k attn.to_v"
_TEXT_QKV = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
_FINAL = {"final_layer.linear": "proj_out", "final_layer.adaLN_modulation.1": "norm_out.linear"}

_FLUX_ENDS = {"img_in": "x_embedder", "txt_in": "context_embedder", **_FINAL}
_FLUX_ATTENTION = {
    "img_attn.qkv": _QKV,
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.qkv": _TEXT_QKV,
    "txt_attn.proj": "attn.to_add_out",
}
_FLUX = {
    **_FLUX_ENDS,
    **_embedders(
        "time_text_embed",
        time_in="timestep_embedder",
        vector_in="text_embedder",
        guidance_in="guidance_embedder",
    ),
    **_blocks(
        "double_blocks",
        "transformer_blocks",
        {
            **_FLUX_ATTENTION,
            "img_mlp.0": "ff.net.0.proj",
            "img_mlp.2": "ff.net.2",
            "img_mod.lin": "norm1.linear",
            "txt_mlp.0": "ff_context.net.0.proj",
            "txt_mlp.2": "ff_context.net.2",
            "txt_mod.lin": "norm1_context.linear",
            # XLabs' own. The first stream is the image's.
            "processor.qkv_lora1": _QKV,
            "processor.proj_lora1": "attn.to_out.0",
            "processor.qkv_lora2": _TEXT_QKV,
            "processor.proj_lora2": "attn.to_add_out",
        },
    ),
    **_blocks(
        "single_blocks",
        "single_transformer_blocks",
        {
            "linear1": f"{_QKV} proj_mlp",
            "linear2": "proj_out",
            "modulation.lin": "norm.linear",
            "processor.qkv_lora": _QKV,
            "processor.proj_lora": "proj_out",
        },
    ),
}
_FLUX_2 = {
    **_FLUX_ENDS,
    **_embedders(
        "time_guidance_embed", time_in="timestep_embedder", guidance_in="guidance_embedder"
    ),
    "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
    "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
    "single_stream_modulation.lin": "single_stream_modulation.linear",
    **_blocks(
        "double_blocks",
        "transformer_blocks",
        {
            **_FLUX_ATTENTION,
            "img_mlp.0": "ff.linear_in",
            "img_mlp.2": "ff.linear_out",
            "txt_mlp.0": "ff_context.linear_in",
            "txt_mlp.2": "ff_context.linear_out",
        },
    ),
    **_blocks(
        "single_blocks",
        "single_transformer_blocks",
        {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"},
    ),
}
_SD3 = {
    **_FINAL,
    "x_embedder.proj": "pos_embed.proj",
    "t_embedder.mlp.0": "time_text_embed.timestep_embedder.linear_1",
    "t_embedder.mlp.2": "time_text_embed.timestep_embedder.linear_2",
    "y_embedder.mlp.0": "time_text_embed.text_embedder.linear_1",
    "y_embedder.mlp.2": "time_text_embed.text_embedder.linear_2",
    **_blocks(
        "joint_blocks",
        "transformer_blocks",
        {
            "x_block.attn.qkv": _QKV,
            "x_block.attn.proj": "attn.to_out.0",
            "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
            "x_block.attn2.proj": "attn2.to_out.0",
            "x_block.mlp.fc1": "ff.net.0.proj",
            "x_block.mlp.fc2": "ff.net.2",
            "x_block.adaLN_modulation.1": "norm1.linear",
            "context_block.attn.qkv": _TEXT_QKV,
            "context_block.attn.proj": "attn.to_add_out",
            "context_block.mlp.fc1": "ff_context.net.0.proj",
            "context_block.mlp.fc2": "ff_context.net.2",
            "context_block.adaLN_modulation.1": "norm1_context.linear",
        },
    ),
}
_WAN_ATTENTION = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "o": "to_out.0",
    "k_img": "add_k_proj",
    "v_img": "add_v_proj",
    "norm_q": "norm_q",
    "norm_k": "norm_k",
    "norm_k_img": "norm_added_k",
}
_WAN_BLOCK = {
    **{f"self_attn.{name}": f"attn1.{ours}" for name, ours in _WAN_ATTENTION.items()},
    **{f"cross_attn.{name}": f"attn2.{ours}" for name, ours in _WAN_ATTENTION.items()},
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "before_proj": "proj_in",
    "after_proj": "proj_out",
}
_WAN = {
    "time_embedding.0": "condition_embedder.time_embedder.linear_1",
    "time_embedding.2": "condition_embedder.time_embedder.linear_2",
    "text_embedding.0": "condition_embedder.text_embedder.linear_1",
    "text_embedding.2": "condition_embedder.text_embedder.linear_2",
    "time_projection.1": "condition_embedder.time_proj",
    "img_emb.proj.0": "condition_embedder.image_embedder.norm1",
    "img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
    "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
    "img_emb.proj.4": "condition_embedder.image_embedder.norm2",
    "head.head": "proj_out",
    **_blocks("blocks", "blocks", _WAN_BLOCK),
    **_blocks("vace_blocks", "vace_blocks", _WAN_BLOCK),
}
ORIGINAL_NAMES = {
    "ChromaTransformer2DModel": _FLUX,
    "ChronoEditTransformer3DModel": _WAN,
    "Flux2Transformer2DModel": _FLUX_2,
    "FluxTransformer2DModel": _FLUX,
    "SD3Transformer2DModel": _SD3,
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": _WAN,
}
_BLOCK_NUMBER = re.compile(r"(?<=blocks_)[0-9]+(?=_)")


def translate(modules: list[AdaptedModule], target: Target) -> list[AdaptedModule]:
    names = ORIGINAL_NAMES.get(str(target.base.config.get("_class_name")), {})
    flat_names = {name.replace(".", "_"): paths for name, paths in names.items()}
    translated = []
    for module in modules:
        flat = module.path.replace(".", "_")
        number = match[0] if (match := _BLOCK_NUMBER.search(flat)) else ""
        paths = flat_names.get(_BLOCK_NUMBER.sub("#", flat, count=1), "").replace("#", number)
        if not paths:
            translated.append(module)
        elif _has_shift_first(paths, target):
            (rows,) = fusing.sizes_of(module, [paths], target)
            halves = [range(rows // 2, rows), range(rows // 2)]
            translated.append(fusing.pick(replace(module, flat=False), paths, halves))
        else:
            translated += fusing.split(replace(module, flat=False), paths.split(), target)
    return translated


def _has_shift_first(path: str, target: Target) -> bool:
    """Whether the halves must swap: diffusers stores a modulation's scale before its shift."""
    if not path.endswith(("norm_out.linear", "norm1_context.linear")):
        return False
    shape = target.shape_of(target.find(f"{path}.weight"))
    return path == "norm_out.linear" or (len(shape) == 2 and shape[0] == 2 * shape[1])


def from_ordered_list(modules: list[AdaptedModule], target: Target) -> list[AdaptedModule]:
    pairs = sorted(modules, key=lambda module: int(module.path))
    if [int(pair.path) for pair in pairs] == list(range(len(pairs))):
        shapes = [_flattened(pair.delta.shape) for pair in pairs]
        for paths in _orders(target):
            if shapes == [_flattened(target.shape_of(f"{path}.weight")) for path in paths]:
                return [replace(pair, path=path) for pair, path in zip(pairs, paths, strict=True)]
    raise target.mismatch(
        f"The adapter is a list of {len(pairs)} pairs of factors, and their number or shapes are "
        "not those of the base's attention, GEGLU and ResNet layers"
    )


def _flattened(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:1], math.prod(shape[1:]))


def _orders(target: Target) -> Iterator[list[str]]:
    for kinds, block_order in product(_CHOICES, _BLOCK_ORDERS):
        pattern = re.compile(rf"(.+\.(?:{'|'.join(kinds)}))\.weight")
        paths = [match[1] for name in target.base.tensors if (match := pattern.fullmatch(name))]
        place = {name: number for number, name in enumerate(f"{_ORDER} {block_order}".split())}
        yield sorted(paths, key=partial(_position, place))


def _position(place: dict[str, int], path: str) -> list[int]:
    return [int(part) if part.isdecimal() else place.get(part, 0) for part in path.split(".")]
