"""Which model types each of transformers' auto classes loads.

model_types.json is generated from transformers by tests/builder/generate_model_types.py, so that
a base can be judged without that library.
"""

import json
from functools import cache
from pathlib import Path

from triton_lora.api.model import Json

TABLE = Path(__file__).with_name("model_types.json")
ENCODER_DECODERS = "is_encoder_decoder"


def loads_as(model_class: str, config: Json) -> bool:
    """Returns whether an auto class loads the config. For any other class, its task decides."""
    types = _table().get(model_class)
    return types is None or config.get("model_type") in types


def is_encoder_decoder(config: Json) -> bool:
    """Reads the flag, which a config.json leaves out where it is its model type's default."""
    default = config.get("model_type") in _table()[ENCODER_DECODERS]
    return bool(config.get("is_encoder_decoder", default))


@cache
def _table() -> dict[str, list[str]]:
    return {name: types.split() for name, types in json.loads(TABLE.read_bytes()).items()}
