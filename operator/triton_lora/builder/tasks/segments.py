"""The `token_type_ids` that a tokenizer gives a pair of texts, worked out from the token ids.

Clients do not send them. The second text starts after the first separator.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

# Where the exported torch model keeps its rule.
ATTRIBUTE = "segment_rule"


@dataclass(frozen=True)
class Segments:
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
