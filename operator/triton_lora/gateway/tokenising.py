"""Turns texts into an encoder's batches, cut where the model's own library would cut them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_lora.api.recipe import Recipe
from triton_lora.builder.tasks.text import sequence_axis
from triton_lora.gateway.errors import invalid
from triton_lora.gateway.text_files import (
    LIBRARY_CONFIG,
    SENTENCE_CONFIG,
    TOKENIZER_CONFIG,
    TextFiles,
)

Item = str | tuple[str, str]

# A tokenizer without a limit saves 1e30.
_NO_LIMIT = 10**9


@dataclass(frozen=True)
class Encoder:
    """How one revision's texts become tokens."""

    tokenizer: Any
    padding: int
    prompt: str
    shortest: int
    longest: int
    """Texts are cut to fit it, unless it is a TensorRT engine's default, which nobody chose."""

    @classmethod
    def of(cls, files: TextFiles, recipe: Recipe) -> "Encoder":
        axis = sequence_axis(recipe.fit.config_of(files.base_config), recipe.engine)
        of_tokenizers = (each.get(TOKENIZER_CONFIG, {}) for each in files.sides)
        stated = (
            files.settings(SENTENCE_CONFIG).get("max_seq_length"),
            *(each.get("model_max_length") for each in of_tokenizers),
        )
        own = next((e for e in stated if isinstance(e, int) and 0 < e < _NO_LIMIT), _NO_LIMIT)
        cut_at = min(own, axis.limit or _NO_LIMIT)
        longest = axis.largest if recipe.engine.backend == "tensorrt" else axis.limit or cut_at
        library, tokens = files.settings(LIBRARY_CONFIG), files.tokens
        prompt = (library.get("prompts") or {}).get(library.get("default_prompt_name")) or ""
        return cls(tokens.cutting_at(cut_at), tokens.padding, str(prompt), axis.smallest, longest)

    def encode(self, items: Sequence[Item]) -> list[list[int]]:
        """Blocks, and lets other threads run meanwhile."""
        given = [
            self.prompt + each if isinstance(each, str) else (self.prompt + each[0], each[1])
            for each in items
        ]
        rows = [e.ids for e in self.tokenizer.encode_batch_fast(given)]
        for number, row in enumerate(rows):
            if not row:
                raise invalid(f"Text {number} is empty.")
            if len(row) > self.longest:
                raise invalid(
                    f"Text {number} has {len(row)} tokens, and the engine takes {self.longest}. "
                    "Set the BaseModel's engine.maxSequenceLength, at which texts are then cut."
                )
        return rows

    def pad(self, rows: Sequence[list[int]]) -> dict[str, NDArray[Any]]:
        shape = (len(rows), max(self.shortest, *map(len, rows)))
        ids, mask = np.full(shape, self.padding, np.int64), np.zeros(shape, np.int64)
        for number, row in enumerate(rows):
            ids[number, : len(row)] = row
            mask[number, : len(row)] = 1
        return {"input_ids": ids, "attention_mask": mask}
