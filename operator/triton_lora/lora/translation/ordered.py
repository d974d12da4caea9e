"""cloneofsimo's files, which name no modules: the pairs are in the order of the model's modules."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from triton_lora.lora.adapter import AdaptedModule
from triton_lora.lora.translation.target import Target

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


def translate(modules: list[AdaptedModule], target: Target) -> list[AdaptedModule]:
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
        numbered = {
            path: [
                int(part) if part.isdecimal() else place.get(part, 0) for part in path.split(".")
            ]
            for path in paths
        }
        yield sorted(paths, key=numbered.__getitem__)
