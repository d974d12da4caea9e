"""Looks up the base's weights under the names that an adapter uses."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.lora.adapter import AdaptedModule
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.base.families import family_of
from triton_lora.lora.formats.tensors import Shape
from triton_lora.lora.layouts.peft_config import PeftConfig
from triton_lora.lora.names import NameResolver

# Where a multimodal model keeps its language model: today, and before transformers 4.52.
_LANGUAGE_MODEL = ("model.language_model.", "language_model.model.", "language_model.")
_TEXT_ONLY = re.compile(r"(?:model\.language_model|language_model\.model|language_model|model)\.")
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


class Target:
    """`tied` names the sides of tied weights, which the checkpoint may not store."""

    def __init__(self, base: BaseIndex, tied: Iterable[str], config: PeftConfig | None) -> None:
        self.base, self.family = base, family_of(base.config)
        self.names = [*base.tensors, *tied]
        self.resolver = NameResolver(self.names, base.config)
        self._config = config

    def find(self, name: str, *, converted: bool = False) -> str | None:
        """Returns the base's name for a tensor, also across a multimodal model's prefixes."""
        spellings = [name]
        rest = name[match.end() :] if (match := _TEXT_ONLY.match(name)) else name
        if "text_config" in self.base.config:
            spellings += [prefix + rest for prefix in _LANGUAGE_MODEL]
        elif "language_model." in name:
            spellings.append(rest)
        found = (self.resolver.resolve(each, converted=converted) for each in spellings)
        return next(filter(None, found), None)

    def weight_of(self, module: AdaptedModule) -> str | None:
        if not module.flat:
            return self.find(f"{module.path}.{module.parameter}")
        path = module.path.replace(".", "_")
        for spelling in (path, sgm_to_diffusers(path, self.base.config)):
            if names := self._flat_names.get(f"{spelling}_{module.parameter}"):
                return min(names) if len(names) == 1 else None
        return None

    def shape_of(self, name: str | None) -> Shape:
        """Returns a tensor's shape, or () if the checkpoint lacks it."""
        return self.base.tensors[name].shape if name in self.base.tensors else ()

    def count(self, setting: str, default: int | None = None) -> int:
        value = self.base.text_config.get(setting) or default
        if not isinstance(value, int) or value < 1:
            raise self.mismatch(f"The adapter's layout needs {setting}, and the base has none")
        return value

    def head_size(self) -> int:
        return self.count(
            "head_dim", self.count("hidden_size") // self.count("num_attention_heads")
        )

    @cached_property
    def _flat_names(self) -> dict[str, set[str]]:
        # Underscores cannot be turned back into dots, so the base's names are flattened instead.
        names = defaultdict(set)
        for name in self.names:
            for spelling in self.resolver.spellings(name):
                names[spelling.replace(".", "_")].add(name)
        return names

    def no_match(self, key: str) -> Refusal:
        return self.mismatch(f"{key} matches no tensor of the base")

    def wrong_shape(self, key: str, found: Shape, name: str, wanted: Shape) -> Refusal:
        return self.mismatch(
            f"{key} is for shape {list(found)}, and the base's {name} has shape {list(wanted)}"
        )

    def mismatch(self, problem: str) -> Refusal:
        named = self._config.base_model_name_or_path if self._config else None
        hint = f": its config names {named}" if named else ""
        return Refusal(
            "AdapterMismatch", f"{problem}. Use the base that the adapter was trained on{hint}."
        )


def sgm_to_diffusers(path: str, config: Json) -> str:
    """Translates a flat UNet path from Stability's code (SGM), as in SDXL files, to diffusers'.

    Any other path is returned unchanged.
    """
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
