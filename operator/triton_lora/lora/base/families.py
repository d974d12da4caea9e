"""What transformers knows about a model type and a checkpoint does not say.

families.json is generated from transformers (Apache-2.0) by tests/lora/generate_families.py,
so that a merge needs neither that library nor torch.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from triton_lora.api.model import Json

TABLE = Path(__file__).with_name("families.json")
DEFAULT_PREFIXES = ("model",)

Renames = list[tuple[str, str]]
"""Patterns and their replacements. Applied in order, they turn old names into current ones."""


@dataclass(frozen=True)
class Family:
    known: bool
    """Whether transformers has this model type. False for diffusers models and remote code."""
    prefixes: tuple[str, ...]
    """Attributes under which a class with a head keeps the bare model, such as `bert`."""
    renames: list[Renames]
    """One list for each class that has any, the classes of nested models included."""
    converted: list[str]
    """Patterns of tensors that loading also splits, fuses or permutes. A rename is not enough."""
    ties: dict[str, dict[str, str]]
    """For each class, maps a tensor to the one it is tied to while `tie_word_embeddings` is on."""
    transposed: frozenset[str]
    """Modules that are a Conv1D, whose weight is [in, out]."""
    scaled_embeddings: frozenset[str] = frozenset()
    """Modules that multiply the rows they look up, which PEFT before 0.18 overlooked."""
    normed_embeddings: frozenset[str] = frozenset()
    """Modules that normalise the rows they look up."""
    transposed_experts: bool = False
    """Whether its expert modules set `is_transposed`."""


def family_of(config: Json) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        return Family(False, (), [], [], {}, frozenset())
    table = _table()
    own = table.get(model_type, {"prefixes": ["transformer", model_type]})
    parts = [table[name] for name in [*_model_types(config), "*"] if name in table]
    renames: list[Renames] = []
    for part in parts:
        renames += [group for group in part.get("renames", []) if group not in renames]

    def modules(kind: str) -> frozenset[str]:
        return frozenset(name for part in parts for name in part.get(kind, []))

    return Family(
        known=model_type in table,
        prefixes=(*own.get("prefixes", []), *DEFAULT_PREFIXES),
        renames=renames,
        converted=[pattern for part in parts for pattern in part.get("converted", [])],
        ties=own.get("ties", {}),
        transposed=modules("transposed"),
        scaled_embeddings=modules("scaled_embeddings"),
        normed_embeddings=modules("normed_embeddings"),
        transposed_experts=any(part.get("transposed_experts") for part in parts),
    )


def _model_types(config: Json) -> Iterator[str]:
    if isinstance(model_type := config.get("model_type"), str):
        yield model_type
    for value in config.values():
        if isinstance(value, dict):
            yield from _model_types(value)


@cache
def _table() -> dict[str, Json]:
    return {name: entry for entry in json.loads(TABLE.read_bytes()) for name in entry["types"]}
