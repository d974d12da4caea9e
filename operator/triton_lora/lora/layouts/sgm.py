"""Translates the UNet block names of Stability's own code, which SDXL files use, to diffusers'."""

import re

from triton_lora.api.model import Json

_OUTSIDE_BLOCKS = {
    "input_blocks_0_0": "conv_in",
    "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2",
    "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
    "out_2": "conv_out",
}
_IN_RESNET = {
    "in_layers_2": "conv1",
    "out_layers_3": "conv2",
    "emb_layers_1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}
_MIDDLE = {"0": "resnets_0", "1": "attentions_0", "2": "resnets_1"}


def to_diffusers(path: str, config: Json) -> str:
    """Both paths are flat. One that is not in SGM's naming comes back as it is."""
    if match := re.fullmatch(r"middle_block_([012])_(.+)", path):
        return f"mid_block_{_MIDDLE[match[1]]}_{_IN_RESNET.get(match[2], match[2])}"
    match = re.fullmatch(r"(input|output)_blocks_([0-9]{1,4})_[012]_(.+)", path)
    layers = config.get("layers_per_block", 2)
    if match is None or not isinstance(layers, int) or layers < 1:
        return _OUTSIDE_BLOCKS.get(path, path)

    # SGM counts layers through the whole UNet. On the way down, conv_in is number 0 and each
    # block's downsampler has a number of its own. On the way up, each block has one more layer.
    side, number, rest = match[1], int(match[2]), match[3]
    block, layer = divmod(number - (side == "input"), layers + 1)
    blocks = f"down_blocks_{block}" if side == "input" else f"up_blocks_{block}"
    if rest == "op" and side == "input" and layer == layers:
        return f"{blocks}_downsamplers_0_conv"
    if rest == "conv" and side == "output" and layer == layers:
        return f"{blocks}_upsamplers_0_conv"
    if rest in _IN_RESNET:
        return f"{blocks}_resnets_{layer}_{_IN_RESNET[rest]}"
    return f"{blocks}_attentions_{layer}_{rest}"
