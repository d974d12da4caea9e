"""Arithmetic that changed between releases of PEFT. An adapter gets that of its own release."""

import math
import re

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.lora.layouts.peft_config import PeftConfig

_VERSION = re.compile(r"v?([0-9]{1,4})\.([0-9]{1,4})(?:\.([0-9]{1,4}))?(?P<dev>\.?dev)?")
Release = tuple[int, int, int]


def _release(config: PeftConfig, key: str) -> tuple[Release, bool]:
    """The release, and whether it is a development version on the way to it."""
    if config.peft_version is None:
        return (0, 17, 1), False  # The last one that did not save its version.
    if not (match := _VERSION.match(config.peft_version)):
        raise _unknown(config, key)
    return (int(match[1]), int(match[2]), int(match[3] or 0)), bool(match["dev"])


def scales_embedding_updates(config: PeftConfig, key: str) -> bool:
    """Whether an embedding that multiplies its output had the adapter's share multiplied too."""
    release, _ = _release(config, key)
    if release == (0, 17, 2):
        raise _unknown(config, key)
    return release >= (0, 18, 0)


def embedding_scale(module: str, width: int, base_config: Json) -> float:
    """What a scaled embedding multiplies its rows by."""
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
        raise _unknown(config, key)
    if release < (0, 19, 0):
        return True
    return says_transposed != (release == (0, 19, 0))


def _unknown(config: PeftConfig, key: str) -> Refusal:
    return Refusal(
        "UnsupportedAdapter",
        f"How {key} applies depends on the release of PEFT, and peft_version "
        f"{config.peft_version!r:.40} does not tell. In the adapter's config, set it to the "
        "release that behaves as the code of training did.",
    )
