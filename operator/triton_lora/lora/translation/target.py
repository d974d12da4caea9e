"""The base, as an adapter's modules look for their weights in it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from triton_lora.errors import Refusal
from triton_lora.lora.adapter import AdaptedModule
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.base.families import family_of
from triton_lora.lora.formats.tensors import Shape
from triton_lora.lora.layouts import sgm
from triton_lora.lora.layouts.peft_config import PeftConfig
from triton_lora.lora.names import NameResolver

# Where a multimodal model keeps its language model: today, and before transformers 4.52.
_LANGUAGE_MODEL = ("model.language_model.", "language_model.model.", "language_model.")
_TEXT_ONLY = re.compile(r"(?:model\.language_model|language_model\.model|language_model|model)\.")


class Target:
    """`tied` names the sides of tied weights, which the checkpoint may not store."""

    def __init__(self, base: BaseIndex, tied: Iterable[str], config: PeftConfig | None) -> None:
        self.base, self.family = base, family_of(base.config)
        self.names = [*base.tensors, *tied]
        self.resolver = NameResolver(self.names, base.config)
        self._config = config

    def find(self, name: str, *, converted: bool = False) -> str | None:
        """An adapter may have been trained on a multimodal model's language model alone."""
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
        for spelling in (path, sgm.to_diffusers(path, self.base.config)):
            if names := self._flat_names.get(f"{spelling}_{module.parameter}"):
                return min(names) if len(names) == 1 else None
        return None

    def shape_of(self, name: str | None) -> Shape:
        """Empty for a tensor that the checkpoint lacks."""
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

    def no_place(self, key: str) -> Refusal:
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
