"""Matches each tensor of an adapter to a tensor of the base, or refuses it."""

import math
import re
from dataclasses import replace

from triton_lora.api.recipe import MergeOptions
from triton_lora.errors import Refusal
from triton_lora.lora import heads
from triton_lora.lora.adapter import AdaptedModule, Part, WholeTensor
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.base.ties import find_ties
from triton_lora.lora.deltas import Delta, Dense, LowRank
from triton_lora.lora.formats.dtypes import FLOAT_TYPES
from triton_lora.lora.formats.tensors import Shape, StoredTensor
from triton_lora.lora.layouts import peft_config
from triton_lora.lora.layouts.factors import corrupt
from triton_lora.lora.translation import diffusion, experts, trainers
from triton_lora.lora.translation.target import Target
from triton_lora.lora.updates import Magnitude, TokenRows, WeightUpdate

_LAYER_NUMBER = re.compile(r"(?<![^.])[0-9]+(?=\.)")
_KEYS_OR_VALUES = re.compile(r"(?<!tower\.)layers\.([0-9]{1,9})\.self_attn\.[kv]_proj\.")


class Matcher:
    """Collects one update for each tensor, in the order in which PEFT would apply them."""

    def __init__(self, part: Part, base: BaseIndex) -> None:
        self.updates: dict[str, WeightUpdate] = {}
        self.ties = find_ties(base, part.config)
        self._part, self._base = part, base
        self._tie_of = {side: group for group in self.ties for side in group.sides}
        self._target = Target(base, self._tie_of, part.config)
        self._family = self._target.family

    def match_all(self, options: MergeOptions) -> None:
        self._part.require_alpha(options.alpha)
        replaced = [(self._replace(whole), whole) for whole in self._part.whole_tensors]
        for name, whole in replaced:
            if not whole.own_copy:
                for side in self._sides_of(name):
                    self.updates.setdefault(side, replace(self.updates[name], name=side))
        for path, values in self._part.token_rows.items():
            self._replace_tokens(path, values)
        modules = _translated_modules(self._part, self._target)
        for module in modules:
            self._add(module, options)
        self._require_every_layer(modules)

    def count_matches(self) -> int:
        """Returns how many of the part's modules have a weight in this base."""
        try:
            modules = _translated_modules(self._part, self._target)
        except Refusal:
            return 0
        return len({module.key for module in modules if self._weight_of(module)})

    def missing_prefix(self) -> str:
        """Returns a prefix such as `bert.` if the adapter's names have it and the base's do not."""
        for prefix in (f"{name}." for name in self._family.prefixes):
            is_used = any(module.path.startswith(prefix) for module in self._part.modules)
            if is_used and not any(name.startswith(prefix) for name in self._base.tensors):
                return prefix
        return ""

    def _find(self, name: str) -> str | None:
        return self._target.find(name) or (name if name in self.updates else None)

    def _weight_of(self, module: AdaptedModule) -> str | None:
        return self._target.weight_of(module) or self._find(f"{module.path}.{module.parameter}")

    def _sides_of(self, name: str) -> tuple[str, ...]:
        return self._tie_of[name].sides if name in self._tie_of else (name,)

    def _current(self, name: str) -> WeightUpdate:
        if name in self.updates:
            return self.updates[name]
        source = name if name in self._base.tensors else self._tie_of[name].stored
        if (dtype := self._base.tensors[source].dtype) not in FLOAT_TYPES:
            raise self._target.mismatch(
                f"The base stores {source} as {dtype}, which is not a weight"
            )
        return WeightUpdate(name, self._base.tensors[source].shape, source)

    def _replace(self, whole: WholeTensor) -> str:
        tensor, name = whole.tensor, self._find(whole.name)
        if name is None:
            name = whole.name
            stacks = {_LAYER_NUMBER.sub("", known) for known in self._target.names}
            is_extra_layer = _LAYER_NUMBER.sub("", name) in stacks
            in_backbone = name.startswith(tuple(f"{each}." for each in self._family.prefixes))
            if is_extra_layer or not ((whole.own_copy and not in_backbone) or heads.is_head(name)):
                raise self._target.no_match(tensor.name)
        elif name in self.updates:
            raise _twice(tensor.name, name)
        elif (shape := self._current(name).shape) != tensor.shape and not heads.may_resize(
            name, shape, tensor.shape, self._base
        ):
            raise self._target.wrong_shape(tensor.name, tensor.shape, name, shape)
        self.updates[name] = WeightUpdate(name, tensor.shape, None, replacement=tensor)
        return name

    def _replace_tokens(self, path: str, values: StoredTensor) -> None:
        name = self._find(f"{path}.weight")
        if name is None:
            raise self._target.no_match(values.name)
        shape = self._current(name).shape
        indices = self._part.config.token_indices_of(path) if self._part.config else []
        if self._part.new_tokens and len(shape) == 2:
            indices = list(range(shape[0], shape[0] + len(self._part.new_tokens)))
            shape = (indices[-1] + 1, shape[1])
            self.updates[name] = replace(self._current(name), shape=shape, source_rows=indices[0])
        if values.shape[:1] != (len(indices),):
            raise corrupt(f"{values.name} does not have a row for each of trainable_token_indices")
        if values.shape[1:] != shape[1:] or not shape:
            raise self._target.wrong_shape(values.name, values.shape, name, shape)
        if self._missed_scale(path, values.name, shape) != 1:
            raise _unscaled(values.name, "every token")
        if not all(0 <= index < shape[0] for index in indices):
            raise Refusal(
                "AdapterMismatch",
                f"{values.name} is for tokens {min(indices)} to {max(indices)}, and {name} has "
                f"{shape[0]} rows. If the vocabulary grew, save with save_embedding_layers=True.",
            )
        for side in self._sides_of(name):
            update = self._current(side)
            if update.tokens is None or side == name:
                self.updates[side] = replace(update, tokens=TokenRows(tuple(indices), values))

    def _add(self, module: AdaptedModule, options: MergeOptions) -> None:
        name = self._weight_of(module)
        if name is None:
            # Earlier releases of transformers built these layers, and never ran them.
            if self._shares_keys_and_values(f"{module.path}.") and module.delta.is_zero():
                return
            raise self._target.no_match(module.key)
        update, delta = self._current(name), module.delta
        if update.delta is not None:
            raise _twice(module.key, name)
        if isinstance(delta, LowRank) and self._is_conv1d(name, delta, update.shape):
            delta = replace(delta, transposed=True)
        if not _fits(delta, update.shape):
            self._require_no_pooling(module, update.shape)
            raise self._target.wrong_shape(module.key, delta.shape, name, update.shape)

        scale = self._trained_scale(module, options.alpha)
        scale *= self._peft_release_factor(module, update)
        magnitude = self._magnitude(module, delta, update, options.scale)
        if module.dora_scale is None:
            scale *= options.scale
        self.updates[name] = replace(update, delta=delta, scale=scale, magnitude=magnitude)
        # mlx-lm runs a tied head through the adapted embedding.
        if self._part.layout == "mlx":
            for side in self._sides_of(name):
                self.updates[side] = replace(self.updates[name], name=side)
        if module.bias:
            self._add_bias(module.bias, name.removesuffix("weight") + "bias", scale)

    def _trained_scale(self, module: AdaptedModule, given_alpha: float | None) -> float:
        alpha = given_alpha if module.alpha is None else module.alpha
        if alpha is None or module.rank is None:
            return 1.0
        is_stabilised = self._part.config and self._part.config.use_rslora
        return alpha / (math.sqrt(module.rank) if is_stabilised else module.rank)

    def _peft_release_factor(self, module: AdaptedModule, update: WeightUpdate) -> float:
        """Returns the extra factor that the adapter's release of PEFT applied in training."""
        config = self._part.config
        if config and ".base_layer.out_proj.lora_" in module.key:
            return 2.0 if peft_config.doubles_attention_output(config, module.key) else 1.0
        if ".lora_embedding_" not in module.key:
            return 1.0
        if module.path.rpartition(".")[2] in self._family.normed_embeddings:
            raise Refusal(
                "UnsupportedAdapter",
                f"{module.key} is added after this model normalises its embedding, so it cannot "
                "be merged. Train the embedding with modules_to_save instead.",
            )
        missed = self._missed_scale(module.path, module.key, update.shape)
        if missed != 1 and module.magnitude:
            raise _unscaled(module.key, "DoRA's share")
        return 1 / missed

    def _missed_scale(self, path: str, key: str, shape: Shape) -> float:
        """Returns the factor of a scaled embedding if PEFT left it out, or else 1."""
        config, module = self._part.config, path.rpartition(".")[2]
        if not config or module not in self._family.scaled_embeddings:
            return 1.0
        scale = peft_config.embedding_scale(module, shape[-1], self._base.config)
        return 1.0 if scale == 1 or peft_config.scales_embedding_updates(config, key) else scale

    def _require_no_pooling(self, module: AdaptedModule, shape: Shape) -> None:
        config, found = self._part.config, module.delta.shape
        if config and config.use_qalora and found[:1] == shape[:1] and found < shape:
            raise Refusal(
                "UnsupportedAdapter",
                f"{module.key} takes pooled inputs, as use_qalora has it on a GPTQ base. "
                "Train without use_qalora.",
            )

    def _is_conv1d(self, name: str, delta: LowRank, shape: Shape) -> bool:
        if len(delta.shape) != 2 or delta.transposed:
            return False
        # PEFT saves the fan_in_fan_out of the last module it met, so that is the last resort.
        if self._family.known:
            return name.removesuffix(".weight").rpartition(".")[2] in self._family.transposed
        claimed = bool(self._part.config and self._part.config.fan_in_fan_out)
        return claimed and delta.shape[::-1] == shape

    def _magnitude(
        self, module: AdaptedModule, delta: Delta, update: WeightUpdate, strength: float
    ) -> Magnitude | None:
        if lengths := module.dora_scale:
            # LyCORIS normalises over inputs or over outputs, and only the shape tells which.
            axis = int(len(lengths.shape) > 1 and lengths.shape[0] == 1 and lengths.shape[1] > 1)
            magnitude = Magnitude(lengths, axis, strength)
        elif lengths := module.magnitude:
            axis = int(isinstance(delta, LowRank) and delta.transposed)
            magnitude = Magnitude(
                lengths, axis if module.magnitude_axis is None else module.magnitude_axis
            )
        else:
            return None
        if math.prod(lengths.shape) != update.shape[magnitude.axis]:
            raise self._target.wrong_shape(lengths.name, lengths.shape, update.name, update.shape)
        return magnitude

    def _add_bias(self, bias: StoredTensor, wanted: str, scale: float) -> None:
        name = self._find(wanted)
        if name is None:
            raise Refusal(
                "UnsupportedAdapter",
                f"{bias.name} adds a bias, and the base has no {wanted} to merge it into. "
                "Train without lora_bias.",
            )
        update = self._current(name)
        if bias.shape != update.shape:
            raise self._target.wrong_shape(bias.name, bias.shape, name, update.shape)
        self.updates[name] = replace(update, delta=Dense(bias), scale=scale)

    def _require_every_layer(self, modules: list[AdaptedModule]) -> None:
        """Refuses the adapter of a shallower model of the same width, which passes all else."""
        config = self._part.config
        if not (config and self._family.known and isinstance(config.target_modules, list)):
            return
        if config.exclude_modules or config.layers_to_transform is not None:
            return
        # A bare name matches in every layer. A longer one may be meant for some layers only.
        stacks = {
            _LAYER_NUMBER.sub("", self._weight_of(module) or "")
            for module in modules
            if module.path.rpartition(".")[2] in config.target_modules
        }
        # Checkpoints can hold further layers, for speculative decoding, that are never loaded.
        depth = self._base.text_config.get("num_hidden_layers")
        for name in self._base.tensors:
            if name in self.updates or _LAYER_NUMBER.sub("", name) not in stacks:
                continue
            if self._shares_keys_and_values(name):
                continue
            number = _LAYER_NUMBER.search(name)
            if number and not (isinstance(depth, int) and int(number[0]) >= depth):
                raise self._target.mismatch(
                    f"The config targets {name}, and the adapter has no tensors for it. "
                    "It is incomplete, or from a model with fewer layers"
                )

    def _shares_keys_and_values(self, name: str) -> bool:
        """Whether a layer reuses an earlier one's keys and values, as in Gemma 3n and Gemma 4."""
        config, match = self._base.text_config, _KEYS_OR_VALUES.search(name)
        depth, shared = config.get("num_hidden_layers"), config.get("num_kv_shared_layers")
        if not match or not isinstance(depth, int):
            return False
        layer, sources = int(match[1]), config.get("kv_source_layers")
        if isinstance(sources, list) and layer < len(sources):
            return bool(sources[layer] != layer)
        return isinstance(shared, int) and depth - shared <= layer < depth


def _fits(delta: Delta, shape: Shape) -> bool:
    """Whether a delta fits a weight. LyCORIS flattens kernels, and linear equals 1x1."""
    if len(shape) < 2:
        return bool(shape) and delta.shape == shape
    flattened = (shape[0], math.prod(shape[1:]))
    return delta.shape in (shape, flattened, (*shape, 1, 1))


def _unscaled(key: str, what: str) -> Refusal:
    return Refusal(
        "UnsupportedAdapter",
        f"{key} is on a scaled embedding, and the config has no peft_version of 0.18 or later. "
        f"Earlier releases left the scale out for {what}, which no merge reproduces. "
        "Train it again with a current PEFT.",
    )


def _twice(key: str, name: str) -> Refusal:
    return Refusal(
        "AmbiguousAdapter",
        f"{key} is the second tensor for {name}. Save one adapter to a file, under one naming.",
    )


def _translated_modules(part: Part, target: Target) -> list[AdaptedModule]:
    """Translates a part's modules to the base's. Unknown ones are left for matching to refuse."""
    modules, config = part.modules, part.config
    match part.layout:
        case "cloneofsimo":
            return diffusion.from_ordered_list(modules, target)
        case "nemo":
            return [piece for module in modules for piece in trainers.from_nemo(module, target)]
        case "torchtune":
            return trainers.from_torchtune(modules, target)
        case "mlx":
            modules = [piece for module in modules for piece in trainers.from_mlx(module, target)]
        case "loralib":
            modules = [trainers.from_loralib(module, target) for module in modules]
    if part.layout == "loralib" or (config and config.enable_lora):
        modules = [trainers.merged_linear(module, config, target) for module in modules]
    if config and config.target_parameters:
        modules = experts.from_parameters(modules, config, target)
    modules = diffusion.translate(experts.onto_stacked(modules, target), target)
    return [_on_input_projection(module, target) for module in modules]


def _on_input_projection(module: AdaptedModule, target: Target) -> AdaptedModule:
    """Points factors on torch's MultiheadAttention itself at its fused q, k and v."""
    if module.parameter == "weight" and f"{module.path}.".endswith(("attention.", "attn.")):
        fused = replace(module, parameter="in_proj_weight")
        return fused if target.weight_of(fused) else module
    return module
