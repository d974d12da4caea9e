"""The forward pass of Llama, Mistral and Qwen in FP32, with a key-value cache and LoRA."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Lora = Mapping[tuple[int, str], tuple[Floats, Floats]]
"""A and the scaled B, by the layer and the module's name in Hugging Face."""


@dataclass
class KvCache:
    length: int = 0
    layers: dict[int, tuple[Floats, Floats]] = field(default_factory=dict)
    """Keys and values, each [heads, tokens, head size]."""


@dataclass(frozen=True)
class Decoder:
    weights: dict[str, Floats]
    """Under their names in Hugging Face."""
    layers: int
    head_size: int
    epsilon: float
    frequencies: Floats

    @property
    def vocabulary(self) -> int:
        return len(self.weights["model.embed_tokens.weight"])

    def widths(self, module: str) -> tuple[int, int]:
        """Returns the sizes of a module's input and output."""
        outputs, inputs = self.weights[f"{_path(0, module)}.weight"].shape
        return inputs, outputs

    def next_logits(self, tokens: Sequence[int], cache: KvCache, lora: Lora) -> Floats:
        """`tokens` follow those in `cache`, and are added to it."""
        embedding = self.weights["model.embed_tokens.weight"]
        hidden = embedding[list(tokens)]
        for layer in range(self.layers):
            normed = self._norm(hidden, f"model.layers.{layer}.input_layernorm")
            hidden = hidden + self._attention(normed, layer, cache, lora)
            normed = self._norm(hidden, f"model.layers.{layer}.post_attention_layernorm")
            gate, up = (self._linear(normed, layer, f"{m}_proj", lora) for m in ("gate", "up"))
            silu = gate * (1 + np.tanh(gate / 2)) / 2
            hidden = hidden + self._linear(silu * up, layer, "down_proj", lora)
        cache.length += len(tokens)
        return self.weights.get("lm_head.weight", embedding) @ self._norm(hidden[-1], "model.norm")

    def _attention(self, hidden: Floats, layer: int, cache: KvCache, lora: Lora) -> Floats:
        count, size = len(hidden), self.head_size
        positions = np.arange(cache.length, cache.length + count, dtype=np.float32)
        angles = np.tile(np.outer(positions, self.frequencies), 2)
        cos, sin = np.cos(angles), np.sin(angles)

        def heads(name: str) -> Floats:
            flat = self._linear(hidden, layer, f"{name}_proj", lora)
            return flat.reshape(count, -1, size).swapaxes(0, 1)

        def rotated(name: str) -> Floats:
            values, norm = heads(name), f"model.layers.{layer}.self_attn.{name}_norm"
            if f"{norm}.weight" in self.weights:
                values = self._norm(values, norm)
            turned = np.concatenate([-values[..., size // 2 :], values[..., : size // 2]], -1)
            return np.asarray(values * cos + turned * sin)

        queries, keys, values = rotated("q"), rotated("k"), heads("v")
        if earlier := cache.layers.get(layer):
            keys = np.concatenate([earlier[0], keys], 1)
            values = np.concatenate([earlier[1], values], 1)
        cache.layers[layer] = keys, values
        # Each head of keys serves a group of heads of queries.
        grouped = queries.reshape(len(keys), -1, count, size)
        scores = grouped @ keys[:, None].swapaxes(-1, -2) / math.sqrt(size)
        scores[..., np.arange(keys.shape[1]) > positions[:, None]] = -np.inf
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (scores / scores.sum(-1, keepdims=True)) @ values[:, None]
        joined = mixed.reshape(-1, count, size).swapaxes(0, 1).reshape(count, -1)
        return self._linear(joined, layer, "o_proj", lora)

    def _linear(self, inputs: Floats, layer: int, module: str, lora: Lora) -> Floats:
        path = _path(layer, module)
        outputs = inputs @ self.weights[f"{path}.weight"].T
        if (bias := self.weights.get(f"{path}.bias")) is not None:
            outputs += bias
        if factors := lora.get((layer, module)):
            outputs += inputs @ factors[0].T @ factors[1].T
        return outputs

    def _norm(self, values: Floats, name: str) -> Floats:
        scale = np.sqrt((values * values).mean(-1, keepdims=True) + self.epsilon)
        normed: Floats = values / scale * self.weights[f"{name}.weight"]
        return normed


def rotary_frequencies(head_size: int, base: float, scaling: Mapping[str, Any] | None) -> Floats:
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    scaling = scaling or {}
    match scaling.get("rope_type") or scaling.get("type") or "default":
        case "default":
            pass
        case "linear":
            frequencies /= scaling["factor"]
        case "llama3":
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            turns = scaling["original_max_position_embeddings"] * frequencies / math.tau
            kept = np.clip((turns - low) / (high - low), 0, 1)
            frequencies *= kept + (1 - kept) / scaling["factor"]
        case other:
            raise ValueError(f"The stand-in has no rotary scaling of the type {other}.")
    return np.asarray(frequencies, np.float32)


def _path(layer: int, module: str) -> str:
    block = "mlp" if module in ("gate_proj", "up_proj", "down_proj") else "self_attn"
    return f"model.layers.{layer}.{block}.{module}"
