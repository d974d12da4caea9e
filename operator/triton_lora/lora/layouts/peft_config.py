"""PEFT's LoraConfig, from adapter_config.json or from the header of a diffusers file.

Some arithmetic changed between releases of PEFT. An adapter gets that of its own release.
"""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from triton_lora.api.model import Json
from triton_lora.errors import Refusal

# Every other method, such as PiSSA or LoftQ, also changes the base before training.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

_FEATURES_THAT_CANNOT_MERGE = {
    "alora_invocation_tokens": "an activated LoRA (aLoRA) applies only after its trigger tokens",
    "layer_replication": "replicated layers change the architecture",
    "arrow_config": "Arrow chooses among several adapters for each token",
}

# These only steer training, or say again what the tensors say.
_FIELDS_WITHOUT_EFFECT = {
    # PEFT reads these five only under their own init_lora_weights.
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "ensure_weight_tying",
    "inference_mode",
    "layers_pattern",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "merge_weights",
    "modules_to_tie",
    "peft_type",
    "qalora_group_size",
    "quantization_config",
    "revision",
    "runtime_config",
    "target_modules_to_tie",
    "use_cache",
    "use_gradient_checkpointing",
}
# A normal pattern takes microseconds of processor time.
_LONGEST_MATCH_SECONDS = 0.25
_VERSION = re.compile(r"v?([0-9]{1,4})\.([0-9]{1,4})(?:\.([0-9]{1,4}))?(?P<dev>\.?dev)?")
_Release = tuple[int, int, int]


def _module_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")


def _is_match(pattern: str, module: str) -> bool:
    compiled = _module_pattern(pattern)
    if not set(pattern) & set("*+?{|"):
        return compiled.match(module) is not None
    # This pattern could backtrack for ever, and `re` has no time limit. Most merges skip the
    # import.
    import regex

    try:
        return regex.match(compiled.pattern, module, timeout=_LONGEST_MATCH_SECONDS) is not None
    except (TimeoutError, regex.error) as error:
        raise Refusal(
            "CorruptAdapter",
            f"The pattern {pattern!r:.80} in the adapter's config cannot be matched against "
            f"{module}: {error}. Name the modules in rank_pattern and alpha_pattern plainly.",
        ) from error


def _compiles(pattern: str) -> str:
    try:
        _module_pattern(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from error
    return pattern


_Pattern = Annotated[str, Field(max_length=1024), AfterValidator(_compiles)]
# JSON has one type of number, and some writers print 8 as 8.0.
_Rank = Annotated[float, Field(ge=1, multiple_of=1)]


class PeftConfig(BaseModel):
    # Strict, because PEFT reads the text "false" as true, and the user may have meant otherwise.
    model_config = ConfigDict(
        strict=True, frozen=True, extra="allow", allow_inf_nan=False, defer_build=True
    )

    r: _Rank | None = None
    lora_alpha: float | None = None
    rank_pattern: dict[_Pattern, _Rank] = {}
    alpha_pattern: dict[_Pattern, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    use_qalora: bool = False
    """PEFT applies it only on a GPTQ base, and the factors then have another shape."""
    lora_bias: bool = False
    bias: str = "none"
    fan_in_fan_out: bool = False
    init_lora_weights: bool | str = True
    target_modules: list[str] | str = []
    exclude_modules: list[str] | str = []
    target_parameters: list[str] = []
    enable_lora: list[bool] = []
    """Early PEFT only: which of the equal parts of a fused layer's outputs have factors."""
    peft_version: str | None = None
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    auto_mapping: dict[str, Any] = {}

    def rank_of(self, module: str) -> float | None:
        return next(_matches(self.rank_pattern, module), self.r)

    def alpha_of(self, module: str) -> float | None:
        # Before 0.14, which added lora_bias, alpha was looked up under the rank's key.
        saved = self.model_fields_set
        if "megatron_core" in saved and not saved & {"lora_bias", "peft_version"}:
            for key in self.rank_pattern:
                if _is_match(key, module):
                    return self.alpha_pattern.get(key, self.lora_alpha)
        return next(_matches(self.alpha_pattern, module), self.lora_alpha)

    def parameters_of(self, module: str) -> set[str]:
        """Returns the `target_parameters` that may belong to a module, if the base has them."""
        names = set()
        for target in self.target_parameters:
            owner, _, name = target.rpartition(".")
            # PEFT writes a bare `down_proj` for experts, and the dense layers do not have one.
            may_have = module.endswith(".experts") != (name == "weight")
            if f".{module}".endswith(f".{owner}") if owner else may_have:
                names.add(name)
        return names

    def saves_whole(self, parameter: str) -> bool:
        # PEFT compares the ends of names, so `classifier` covers `pre_classifier` too.
        return any(f"{module}." in parameter for module in self.modules_to_save)

    def token_indices_of(self, module: str) -> list[int]:
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((rows for name, rows in indices.items() if module.endswith(name)), [])

    @property
    def model_class(self) -> str | None:
        """The class that PEFT wrapped. PEFT records it only if there is no task type."""
        name = self.auto_mapping.get("base_model_class")
        return name if isinstance(name, str) else None

    @property
    def unknown_fields(self) -> list[str]:
        extra = self.model_extra or {}
        return [name for name in extra if extra[name] and name not in _FIELDS_WITHOUT_EFFECT]


def _matches(patterns: dict[str, float], module: str) -> Iterator[float]:
    return (value for key, value in patterns.items() if _is_match(key, module))


def parse_peft_config(fields: Json, label: str) -> PeftConfig:
    by_peft = "Merge it with PEFT where that can, and use the result as a base model."
    if (kind := str(fields.get("peft_type") or "LORA")).strip().upper() != "LORA":
        raise Refusal("UnsupportedAdapter", f"{label} has peft_type {kind!r}, not LORA. {by_peft}")
    try:
        config = PeftConfig.model_validate({k: v for k, v in fields.items() if v is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise Refusal(
            "CorruptAdapter",
            f"{label} has {first['loc'][0]}: {first['input']!r:.80}. {first['msg']}. "
            "Correct the field, or restore the config as PEFT saved it.",
        ) from error

    init = config.init_lora_weights
    if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
        raise Refusal(
            "UnsupportedAdapter",
            f"{label} has init_lora_weights: {init}, which trains against altered base weights. "
            "Save it as a plain LoRA, with save_pretrained(..., "
            "path_initial_model_for_weight_conversion=...). If the base is that altered model, "
            "set init_lora_weights to true.",
        )
    for name in config.unknown_fields:
        if why := _FEATURES_THAT_CANNOT_MERGE.get(name):
            raise Refusal(
                "UnsupportedAdapter",
                f"{label} sets {name}, which cannot be merged: {why}. Train it without {name}.",
            )
        # PEFT names the switch of each new variant in one of these two ways.
        if name.startswith("use_") or name.endswith("_config"):
            raise Refusal(
                "UnsupportedAdapter",
                f"{label} sets {name}, a variant of LoRA that is not supported. {by_peft}",
            )
    return config


def _release(config: PeftConfig, key: str) -> tuple[_Release, bool]:
    """Returns PEFT's release, and whether it is a development version before that release."""
    if config.peft_version is None:
        return (0, 17, 1), False  # The last one that did not save its version.
    if not (match := _VERSION.match(config.peft_version)):
        raise _unknown_release(config, key)
    return (int(match[1]), int(match[2]), int(match[3] or 0)), bool(match["dev"])


def scales_embedding_updates(config: PeftConfig, key: str) -> bool:
    """Whether PEFT applied a scaled embedding's factor to the adapter's update too."""
    release, _ = _release(config, key)
    if release == (0, 17, 2):
        raise _unknown_release(config, key)
    return release >= (0, 18, 0)


def embedding_scale(module: str, width: int, base_config: Json) -> float:
    """Returns the factor by which a scaled embedding multiplies its rows."""
    nested = (each for each in base_config.values() if isinstance(each, dict))
    for config in (base_config, *nested):
        if config.get("scale_embedding") is False:
            return 1.0
        size = config.get("hidden_size_per_layer_input")
        if module.endswith("per_layer") and isinstance(size, int) and size > 0:
            return math.sqrt(size)
    return math.sqrt(width)


def doubles_attention_output(config: PeftConfig, key: str) -> bool:
    """Whether the update of a MultiheadAttention's out_proj was added twice."""
    release, is_development = _release(config, key)
    return release < ((0, 21, 1) if is_development else (0, 22, 0))


def flips_experts(config: PeftConfig, says_transposed: bool, key: str) -> bool:
    """Whether an expert's matrix got the transpose of B times A.

    `says_transposed` is the `is_transposed` of transformers' module, which PEFT ignored before
    0.19.0, and read the wrong way round in that release.
    """
    release, is_development = _release(config, key)
    if is_development and (release == (0, 19, 1) or (release == (0, 18, 2) and says_transposed)):
        raise _unknown_release(config, key)
    if release < (0, 19, 0):
        return True
    return says_transposed != (release == (0, 19, 0))


def _unknown_release(config: PeftConfig, key: str) -> Refusal:
    return Refusal(
        "UnsupportedAdapter",
        f"How {key} applies depends on the release of PEFT, and peft_version "
        f"{config.peft_version!r:.40} does not tell. In the adapter's config, set it to the "
        "release that behaves as the code of training did.",
    )
