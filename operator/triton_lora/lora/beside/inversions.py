"""Textual inversions in files of their own, as pivotal tuning saves them beside a LoRA."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from triton_lora.errors import Refusal
from triton_lora.lora.formats.tensors import StoredTensor, computed
from triton_lora.lora.layouts.embeddings import Embedding
from triton_lora.lora.layouts.file_names import EMBEDDING

_BY_TOKEN = re.compile(r"learned_embeds(?P<second>_2)?[-\w]*\.\w+|.*\.ti\.\w+")
# diffusers' advanced scripts and Replicate's trainer save rows by encoder, without their tokens.
# Both always name them <s0>, <s1> and so on.
_ENCODERS = {
    "clip_l": "text_encoder",
    "clip_g": "text_encoder_2",
    "t5": "text_encoder_2",
    "text_encoders_0": "text_encoder",
    "text_encoders_1": "text_encoder_2",
}
_UNNAMED = re.compile(r"emb_params|clip_[lg]|string_to_param\..*")
_MOST_TOKENS = 77


def read_inversion(name: str, tensors: Mapping[str, StoredTensor]) -> dict[str, list[Embedding]]:
    """By component. Empty if the file is not a textual inversion."""
    found: dict[str, list[Embedding]] = defaultdict(list)
    if EMBEDDING.search(name) and all(_is_numbered(*each) for each in tensors.items()):
        for key, rows in tensors.items():
            for row in range(rows.shape[0]):
                vector = computed(rows, rows.shape[1:], partial(rows.rows, row, row + 1))
                found[_ENCODERS[key]].append(Embedding(f"<s{row}>", vector, key != "t5"))
    elif any(map(_UNNAMED.fullmatch, tensors)):
        raise Refusal(
            "UnsupportedAdapter",
            f"{name} beside the adapter is a textual inversion that does not say for which token. "
            "Name the adapter's own file, and load the embedding in your pipeline.",
        )
    elif match := _BY_TOKEN.fullmatch(name.rpartition("/")[2]):
        component = "text_encoder_2" if match["second"] else "text_encoder"
        found[component] = [Embedding(token, rows, True) for token, rows in tensors.items()]
    return dict(found)


def _is_numbered(key: str, rows: StoredTensor) -> bool:
    return key in _ENCODERS and len(rows.shape) == 2 and 0 < rows.shape[0] <= _MOST_TOKENS
