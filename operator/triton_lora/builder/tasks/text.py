"""What all text tasks share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_lora.api.model import Json
from triton_lora.api.recipe import EngineSettings
from triton_lora.builder.tasks import segments
from triton_lora.builder.tasks.definition import Axis, Input, Shape, TaskDefinition, require_ordered
from triton_lora.builder.tasks.model_types import is_encoder_decoder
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


def is_text_model(config: Json) -> bool:
    is_speech = "conv_dim" in config or "num_mel_bins" in config  # these have vocabularies too
    return "vocab_size" in config and not is_speech and not is_encoder_decoder(config)


def text_inputs(config: Json, engine: EngineSettings) -> list[Input]:
    sequence = sequence_axis(config, engine)
    return [token_ids(config, sequence), Input("attention_mask", "INT64", (sequence,), _mask)]


def run(model: Any, input_ids: Any, mask: Any) -> Any:
    """Calls the model with all that its tokenizer would have given it."""
    rule = getattr(model, segments.ATTRIBUTE, None)
    more = {"token_type_ids": rule.of(input_ids, mask)} if rule else {}
    return model(input_ids, attention_mask=mask, **more)


def outputs(*names: str) -> Callable[..., dict[str, Any]]:
    """Returns a `forward` that serves these outputs of the model as they are."""

    def forward(model: Any, input_ids: Any, attention_mask: Any) -> dict[str, Any]:
        result = run(model, input_ids, attention_mask)
        return {name: result[name] for name in names}

    return forward


text_task = partial(
    TaskDefinition,
    accepts=is_text_model,
    needs="an encoder-only or decoder-only text model",
    inputs=text_inputs,
)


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


def first_token(hidden: Any, mask: Any) -> Any:
    """Returns the hidden state of each row's first real token, whichever side is padded."""
    is_first = mask * (mask.cumsum(1) == 1)
    return (hidden * is_first[..., None].to(hidden.dtype)).sum(1)


def last_token(hidden: Any, mask: Any) -> Any:
    """Returns the hidden state of each row's last real token, whichever side is padded."""
    is_last = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return (hidden * is_last[..., None].to(hidden.dtype)).sum(1)
