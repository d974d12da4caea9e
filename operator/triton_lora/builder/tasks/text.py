"""The inputs of a text model, and the ways to pool its hidden states."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_lora.api.model import Json
from triton_lora.api.recipe import EngineSettings, Pooling
from triton_lora.builder.tasks.definition import (
    Axis,
    Input,
    Shape,
    is_encoder_decoder,
    require_ordered,
)
from triton_lora.errors import Refusal

# In an export's copy of the config: the token between the two texts of a pair.
SEPARATOR = "pair_separator"

# TensorRT reserves memory for the largest shape, and attention grows with its square. A model
# that advertises 131,072 positions would not build at its full length.
_LONGEST_DEFAULT = 1024
_TYPICAL_LENGTH = 128
# These number their positions from just after the padding token's id, which is 1.
_POSITIONS_START_AT_TWO = {
    "camembert",
    "data2vec-text",
    "ibert",
    "longformer",
    "luke",
    "mpnet",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
}
# Far below any hidden state, and still finite when a rounding is simulated on it.
_MASKED = -1e9
# Where the exported torch model keeps its `Segments`.
SEGMENTS_ATTRIBUTE = "segment_rule"


def is_text_model(config: Json) -> bool:
    is_speech = "conv_dim" in config or "num_mel_bins" in config  # these have vocabularies too
    return "vocab_size" in config and not is_speech and not is_encoder_decoder(config)


def text_inputs(config: Json, engine: EngineSettings) -> list[Input]:
    sequence = sequence_axis(config, engine)
    return [token_ids(config, sequence), Input("attention_mask", "INT64", (sequence,), _mask)]


def sequence_axis(config: Json, engine: EngineSettings) -> Axis:
    limit = config.get("max_position_embeddings") or config.get("n_positions")
    if limit and config.get("model_type") in _POSITIONS_START_AT_TWO:
        limit -= 2
    shortest, typical = engine.min_sequence_length, engine.opt_sequence_length
    longest = engine.max_sequence_length or min(limit or _LONGEST_DEFAULT, _LONGEST_DEFAULT)
    require_ordered("SequenceLength", shortest, typical, longest)
    if limit and longest > limit:
        raise Refusal(
            "SequenceTooLong",
            f"maxSequenceLength is {longest}, but the base has positions for only {limit} tokens. "
            f"Lower it, or leave it out.",
        )
    return Axis(
        "sequence",
        smallest=shortest or 1,
        typical=typical or _TYPICAL_LENGTH,
        largest=longest,
        probed=(8, 5),
        traced=min(7, longest),
        limit=engine.max_sequence_length or limit,
    ).within_range()


def token_ids(config: Json, sequence: Axis) -> Input:
    vocabulary = config["vocab_size"]

    def fill(random: "np.random.Generator", shape: Shape) -> NDArray[Any]:
        # Special and unused tokens sit at either end of a vocabulary.
        ids = random.integers(vocabulary // 10, vocabulary // 2 + 1, shape)
        if SEPARATOR in config:
            ids[::2, shape[1] // 2] = config[SEPARATOR]  # so that probes cover pairs too
        return ids

    return Input("input_ids", "INT64", (sequence,), fill, choices=vocabulary)


def _mask(_: "np.random.Generator", shape: Shape) -> NDArray[Any]:
    """Pads every second row, so that an engine which ignores the mask is found out."""
    mask = np.ones(shape)
    mask[1::2, max(1, shape[1] - 2) :] = 0
    return mask


def pool(mode: Pooling, hidden: Any, mask: Any) -> Any:
    """Returns one vector from each text's hidden states, whichever side is padded."""
    if mode in ("cls", "lasttoken"):
        place = 1 if mode == "cls" else mask.sum(1, keepdim=True)
        is_chosen = mask * (mask.cumsum(1) == place)
        return (hidden * is_chosen[..., None].to(hidden.dtype)).sum(1)
    if mode == "max":
        return hidden.masked_fill(mask[..., None] == 0, _MASKED).amax(1)
    weights = (mask * mask.cumsum(1) if mode == "weightedmean" else mask).float()
    total = weights.sum(1, keepdim=True).clamp(min=1e-9)
    summed = (hidden * weights[..., None]).sum(1)
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def unit_length(vectors: Any) -> Any:
    return vectors / (vectors * vectors).sum(1, keepdim=True).sqrt().clamp(min=1e-12)


@dataclass(frozen=True)
class Segments:
    """Works out a pair's `token_type_ids`, which clients do not send, from the token ids.

    The second text starts after the first separator.
    """

    separator: int | None = None
    """None where the base has no tokenizer to tell."""
    apart: dict[int, int] = field(default_factory=dict)
    """Tokens with a segment of their own, such as XLNet's class token."""

    def of(self, input_ids: Any, mask: Any) -> Any:
        separator = _separator_of(input_ids, mask) if self.separator is None else self.separator
        separators = mask * (input_ids == separator)
        segments = mask * (separators.cumsum(1) > separators)
        for token, segment in self.apart.items():
            segments = segments.masked_fill(input_ids == token, segment)
        return segments


def _separator_of(input_ids: Any, mask: Any) -> Any:
    """Guesses each row's separator: a BERT's text ends with [SEP], whose id follows [CLS]'s.

    A row that does not look like that gets -1, which is no token.
    """
    count = mask.cumsum(1)
    first = (input_ids * mask * (count == 1)).sum(1, keepdim=True)
    last = (input_ids * mask * (count == mask.sum(1, keepdim=True))).sum(1, keepdim=True)
    return last.masked_fill(last != first + 1, -1)


def learn_segments(model: Any, tokenizer: Any) -> Segments | None:
    """Returns the tokenizer's rule, or None if the library puts every token in segment 0."""
    count = getattr(model.config, "type_vocab_size", None)
    takes_them = "token_type_ids" in inspect.signature(model.forward).parameters
    if not takes_them or (count is not None and count < 2):
        return None
    if tokenizer is None:
        return Segments() if count else None
    pair = tokenizer("a", "b")
    ids, segments = pair["input_ids"], pair.get("token_type_ids", [])
    if 1 not in segments[1:] or ids[segments.index(1) - 1] not in tokenizer.all_special_ids:
        return None
    apart = {token: segment for token, segment in zip(ids, segments, strict=True) if segment > 1}
    return Segments(ids[segments.index(1) - 1], apart)
