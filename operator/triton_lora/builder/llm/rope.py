"""Rotary positions, in the variants that Llama, Mistral and Qwen checkpoints use."""

import math
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from triton_lora.api.model import Json
from triton_lora.builder.llm.decoder import Decoder, corrupt_config, first_problem
from triton_lora.errors import Refusal
from triton_lora.lora.formats.dtypes import Floats

_KINDS = ("default", "dynamic", "linear", "llama3", "yarn")
_Positive = Annotated[float, Field(gt=0)]


class Rope(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)

    rope_type: str
    rope_theta: Annotated[float, Field(gt=1)]
    original_max_position_embeddings: _Positive
    factor: _Positive = 1
    low_freq_factor: _Positive = 1
    high_freq_factor: _Positive = 4
    beta_fast: _Positive = 32
    beta_slow: _Positive = 1
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    partial_rotary_factor: float = 1

    def reach(self, decoder: Decoder) -> int:
        """Returns the most tokens that it has positions for."""
        stated = decoder.max_position_embeddings
        if self.rope_type in ("linear", "yarn"):
            return max(stated, int(self.original_max_position_embeddings * self.factor))
        return stated

    def tables(self, positions: NDArray[np.int64], head_size: int) -> tuple[Floats, Floats]:
        """The cosines and the sines, each [positions, 1, head_size]."""
        angles = np.tile(positions[:, None, None] * self._frequencies(head_size), 2)
        cosines, sines = np.cos(angles) * self._amplitude(), np.sin(angles) * self._amplitude()
        return cosines.astype(np.float32), sines.astype(np.float32)

    def _frequencies(self, head_size: int) -> NDArray[np.float64]:
        pairs = np.arange(head_size // 2, dtype=np.float64)
        plain = self.rope_theta ** (-2 * pairs / head_size)
        # The share of each frequency that is slowed down by the factor. The dynamic kind slows
        # none until a text is longer than the stated positions.
        slowed = np.full_like(plain, self.rope_type == "linear")
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * plain / (2 * math.pi)
            slowed = 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor)
        elif self.rope_type == "yarn":
            low, high = (self._pair_with(n, head_size) for n in (self.beta_fast, self.beta_slow))
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            slowed = _ramp(pairs, max(low, 0), min(high, head_size - 1))
        return plain * (1 - slowed + slowed / self.factor)

    def _pair_with(self, turns: float, head_size: int) -> float:
        """Which pair of values turns this often within the original positions."""
        period = self.original_max_position_embeddings / (2 * math.pi * turns)
        return head_size / 2 * math.log(period, self.rope_theta)

    def _amplitude(self) -> float:
        if self.rope_type != "yarn":
            return 1
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


def _ramp(values: NDArray[np.float64], low: float, high: float) -> NDArray[np.float64]:
    return np.clip((values - low) / (high - low or 1e-3), 0, 1)


def _settings(config: Json) -> Json:
    """transformers 4 writes rope_theta and rope_scaling, and transformers 5 rope_parameters."""
    older, newer = config.get("rope_scaling"), config.get("rope_parameters")
    settings = _completed(older or newer or {}, config)
    if newer and _completed(newer, config) != settings:
        raise Refusal(
            "CorruptBase",
            "The base's config.json has both rope_parameters and rope_scaling, and they differ. "
            "Move the scaling into rope_parameters, beside rope_theta.",
        )
    return settings


def _completed(nested: object, config: Json) -> Json:
    if not isinstance(nested, dict) or any(isinstance(each, dict) for each in nested.values()):
        raise _unsupported("settings that are not one set for all layers")
    outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    given = {name: value for name, value in (outer | nested).items() if value is not None}
    return {"rope_type": given.pop("type", "default"), "rope_theta": 10000.0} | given


def read_rope(config: Json, decoder: Decoder) -> Rope:
    settings = _settings(config)
    if settings["rope_type"] not in _KINDS:
        raise _unsupported(f"the type {settings['rope_type']!r:.40}")
    if settings["rope_type"] != "default" and "factor" not in settings:
        raise corrupt_config("lacks the factor of its rope scaling")
    original = {"original_max_position_embeddings": decoder.max_position_embeddings}
    try:
        rope = Rope.model_validate(original | settings)
    except ValidationError as error:
        raise corrupt_config(first_problem(error)) from error
    if rope.partial_rotary_factor != 1:
        raise _unsupported("a partial_rotary_factor")
    return rope


def _unsupported(what: str) -> Refusal:
    return Refusal(
        "UnsupportedBase",
        f"The base's rotary positions have {what}, so an engine's answers could not be checked. "
        f"Use a base with one of the types {', '.join(_KINDS)}, or another backend.",
    )
