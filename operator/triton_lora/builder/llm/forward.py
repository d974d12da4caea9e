"""The next token's logits, in NumPy, from a checkpoint that is never in memory as a whole."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from triton_lora.builder.llm.decoder import (
    CLASS_OF_FAMILY,
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    Decoder,
    read_decoder,
    unsupported_family,
)
from triton_lora.builder.llm.rope import Rope, read_rope
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex, Checkpoint
from triton_lora.lora.formats.dtypes import Floats
from triton_lora.lora.updates import WeightUpdate

Tokens = tuple[int, ...]
# Reads a runtime adapter's A and its scaled B for one module.
Factors = Callable[[], tuple[Floats, Floats]]

# 4 MiB of float32. With fewer rows at a time, a matrix product waits for memory.
_CHUNK_ELEMENTS = 1 << 20


def read_architecture(base: BaseIndex) -> tuple[Decoder, Rope]:
    """Refuses a model that this forward pass would compute wrongly."""
    decoder = read_decoder(base.config)
    if base.architectures[:1] not in ([], [CLASS_OF_FAMILY[decoder.model_type]]):
        raise unsupported_family(base.architectures[0])
    if decoder.hidden_act != "silu":
        raise unsupported_family(f"model with the activation {decoder.hidden_act}")
    for name, shape in decoder.shapes().items():
        found = base.tensors.get(name)
        if found is None or found.shape != shape:
            raise Refusal(
                "CorruptBase",
                f"By its config.json the base has {name} of shape {list(shape)}, and its weights "
                f"have {list(found.shape) if found else 'none'}. Use the files of one save.",
            )
    return decoder, read_rope(base.config, decoder)


@dataclass(frozen=True)
class Variant:
    """One way to compute the model."""

    updates: Mapping[str, WeightUpdate] = field(default_factory=dict)
    beside: Mapping[str, Factors] = field(default_factory=dict)
    """Factors whose product is added to a module's result, as a runtime adapter's is."""
    bits: int | None = None
    """The significant bits that weights and results are rounded to."""


def next_logits(
    base: Checkpoint, variants: Sequence[Variant], prompts: Sequence[Tokens]
) -> list[Floats]:
    """Returns [prompts, vocabulary] for each variant. A prefix of another prompt is free."""
    decoder, rope = read_architecture(base.index)
    # A token is computed once for each distinct text that leads up to it.
    texts = sorted({prompt[: end + 1] for prompt in prompts for end in range(len(prompt))})
    positions = np.array([len(text) - 1 for text in texts])
    visible = np.array([[text[: len(other)] == other for other in texts] for text in texts])
    names, tables = decoder.shapes(), rope.tables(positions, decoder.head_size)

    models = [_Model(base, variant, decoder, names, *tables, visible) for variant in variants]
    with np.errstate(all="ignore"):
        states = [model.embed([text[-1] for text in texts]) for model in models]
        # Layer by layer, so that the second variant finds the weights in the page cache.
        for number in range(decoder.num_hidden_layers):
            states = [m.layer(state, number) for m, state in zip(models, states, strict=True)]
        last = [texts.index(prompt) for prompt in prompts]
        return [model.logits(state[last]) for model, state in zip(models, states, strict=True)]


@dataclass(frozen=True)
class _Model:
    base: Checkpoint
    variant: Variant
    decoder: Decoder
    names: Collection[str]
    cosines: Floats
    sines: Floats
    visible: NDArray[np.bool_]
    """Whether the token of a row attends to that of a column."""

    def embed(self, tokens: list[int]) -> Floats:
        """Looks up the tokens. Without the adapter, a token that it added gives zeros."""
        ids, start = np.array(tokens), 0
        states = np.zeros((len(ids), self.decoder.hidden_size), np.float32)
        for chunk in self._chunks(EMBEDDING):
            inside = (ids >= start) & (ids < start + len(chunk))
            states[inside] = chunk[ids[inside] - start]
            start += len(chunk)
        return states

    def layer(self, states: Floats, number: int) -> Floats:
        layer = f"model.layers.{number}"
        normed = self._norm(states, f"{layer}.input_layernorm.weight")
        states = self._round(states + self._attend(normed, f"{layer}.self_attn"))
        normed = self._norm(states, f"{layer}.post_attention_layernorm.weight")
        gate = self._project(normed, f"{layer}.mlp.gate_proj.weight")
        gate = self._round(gate / (1 + np.exp(-gate)))
        inner = self._round(gate * self._project(normed, f"{layer}.mlp.up_proj.weight"))
        return self._round(states + self._project(inner, f"{layer}.mlp.down_proj.weight"))

    def logits(self, states: Floats) -> Floats:
        has_own_head = HEAD in self.names or HEAD in self.variant.updates
        return self._project(self._norm(states, FINAL_NORM), HEAD if has_own_head else EMBEDDING)

    def _attend(self, states: Floats, module: str) -> Floats:
        decoder = self.decoder
        queries, keys, values = (self._heads(states, module, side) for side in "qkv")
        group = decoder.num_attention_heads // decoder.kv_heads
        keys, values = keys.repeat(group, axis=0), values.repeat(group, axis=0)
        scores = queries @ keys.transpose(0, 2, 1) * np.float32(decoder.head_size**-0.5)
        scores = np.where(self.visible, scores, np.float32("-inf"))
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        shares = self._round(shares / shares.sum(-1, keepdims=True))
        mixed = self._round(shares @ values).transpose(1, 0, 2).reshape(len(states), -1)
        return self._project(mixed, f"{module}.o_proj.weight")

    def _heads(self, states: Floats, module: str, side: str) -> Floats:
        """Returns the queries, keys or values as [heads, tokens, head size]."""
        heads = self._project(states, f"{module}.{side}_proj.weight")
        heads = heads.reshape(len(states), -1, self.decoder.head_size)
        if (norm := f"{module}.{side}_norm.weight") in self.names:
            heads = self._norm(heads, norm)
        if side != "v":
            first, second = np.split(heads, 2, axis=-1)
            turned = np.concatenate([-second, first], axis=-1)
            along = self._round(heads * self._round(self.cosines))
            heads = self._round(along + self._round(turned * self._round(self.sines)))
        return heads.transpose(1, 0, 2)

    def _norm(self, states: Floats, name: str) -> Floats:
        squares = np.square(states).mean(-1, keepdims=True) + np.float32(self.decoder.rms_norm_eps)
        return self._round(self._round(states / np.sqrt(squares)) * self._whole(name))

    def _project(self, states: Floats, name: str) -> Floats:
        result = np.concatenate([states @ chunk.T for chunk in self._chunks(name)], axis=1)
        if (bias := name.removesuffix("weight") + "bias") in self.names:
            result += self._whole(bias)
        result = self._round(result)
        if factors := self.variant.beside.get(name):
            down, up = map(self._round, factors())
            result = self._round(result + self._round(self._round(states @ down.T) @ up.T))
        return result

    def _whole(self, name: str) -> Floats:
        return np.concatenate(list(self._chunks(name)))

    def _chunks(self, name: str) -> Iterator[Floats]:
        tensors = self.base.tensors
        update = self.variant.updates.get(name) or WeightUpdate(name, tensors[name].shape, name)
        blocks: list[Floats] = []
        for block in update.blocks(tensors[update.source].rows if update.source else None):
            blocks.append(block)
            if len(blocks) * block.size >= _CHUNK_ELEMENTS:
                yield self._round(np.concatenate(blocks))
                blocks = []
        if blocks:
            yield self._round(np.concatenate(blocks))

    def _round(self, values: Floats) -> Floats:
        """Rounds to the variant's significant bits, and keeps float32's range."""
        if self.variant.bits is None:
            return values
        dropped = 24 - self.variant.bits
        bits = np.ascontiguousarray(values).view(np.uint32)
        # Ties go to even: sums of rounded values tie often, and would otherwise drift upwards.
        rounded = (bits >> dropped) & 1
        rounded += bits
        rounded += (1 << (dropped - 1)) - 1
        rounded &= np.uint32(2**32 - 2**dropped)
        return rounded.view(np.float32)
