"""Textual inversions saved in or next to a LoRA's file: new tokens and their embedding rows."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from triton_lora.errors import Refusal
from triton_lora.lora.formats.tensors import StoredTensor, TensorFile, computed, concatenated
from triton_lora.lora.layouts.folders import EMBEDDING

TOKEN_EMBEDDING = "text_model.embeddings.token_embedding"

_BUNDLED = re.compile(r"bundle_emb\.(?P<token>.+?)(?:\.(?P<encoder>string_to_param\.\*|\w+))?")
_UNNAMED = re.compile(r"emb_params|clip_[lg]|string_to_param\..*")
_CLIP = {
    "clip_l": "text_encoder",
    "clip_g": "text_encoder_2",
    # The web UI's names for the only text encoder of Stable Diffusion 1 and 2.
    "emb_params": "text_encoder",
    "string_to_param.*": "text_encoder",
    None: "text_encoder",
}
# The web UI also saves which token stands for the embedding in training. It holds no weights.
_PLACEHOLDER = re.compile(r"bundle_emb\..+\.string_to_token\.\*")
# cloneofsimo's header has this under each key that is a token.
_IS_TOKEN = "<embed>"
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
_MOST_TOKENS = 77


class Embedding(NamedTuple):
    token: str
    rows: StoredTensor
    is_for_clip: bool

    @property
    def tokens(self) -> list[str]:
        """A token for each row, named as diffusers does. Its pipelines expand the first to all."""
        count = self.rows.shape[0] if len(self.rows.shape) == 2 else 1
        return [self.token, *(f"{self.token}_{number}" for number in range(1, count))]


def split_embeddings(file: TensorFile) -> tuple[TensorFile, dict[str, list[Embedding]]]:
    """Returns the file without its embeddings, and the embeddings by component."""
    others, embeddings = set(), defaultdict(list)
    for name, tensor in sorted(file.tensors.items()):
        if _UNNAMED.fullmatch(name):
            raise Refusal(
                "UnsupportedAdapter",
                f"{name} is the embedding of a textual inversion, and the file does not say for "
                f"which token. Rename it to bundle_emb.<token>.{name}, or save the LoRA alone.",
            )
        if _PLACEHOLDER.fullmatch(name):
            continue
        if file.metadata.get(name) == _IS_TOKEN:
            embeddings["text_encoder"].append(Embedding(name, tensor, True))
        elif match := _BUNDLED.fullmatch(name):
            encoder = match["encoder"]
            other = "text_encoder_3" if str(encoder).startswith("t5") else "text_encoder"
            component = _CLIP.get(str(encoder).removesuffix("_out"), other)
            embeddings[component].append(Embedding(match["token"], tensor, encoder in _CLIP))
        else:
            others.add(name)
    in_order = {name: tensor for name, tensor in file.tensors.items() if name in others}
    return TensorFile(in_order, file.metadata), embeddings


def new_rows(embeddings: list[Embedding], component: str | None) -> tuple[list[str], StoredTensor]:
    """Returns the new tokens of one text encoder, and a tensor with a row for each."""
    first = embeddings[0].rows
    for each in embeddings:
        if not each.is_for_clip:
            raise Refusal(
                "UnsupportedAdapter",
                f"{each.rows.name} is a textual inversion, and only those for the input of CLIP "
                f"can be merged. Leave it out with --skip {component} (in a manifest, "
                f"skipComponents: [{component}]), and load it in your pipeline.",
            )
        if len(each.rows.shape) not in (1, 2) or each.rows.shape[-1] != first.shape[-1]:
            raise Refusal(
                "CorruptAdapter",
                f"The embedding {each.rows.name} has shape {list(each.rows.shape)}, which is not "
                "rows as wide as those of the others. Save or download the adapter again.",
            )
    tokens = [token for each in embeddings for token in each.tokens]
    if len({token.lower() for token in tokens}) < len(tokens):
        raise Refusal(
            "AmbiguousAdapter",
            f"The bundled embeddings have a token twice: {', '.join(tokens):.200}. Rename one.",
        )
    return tokens, concatenated([each.rows for each in embeddings], first.shape[-1])


def read_inversion(name: str, tensors: Mapping[str, StoredTensor]) -> dict[str, list[Embedding]]:
    """Returns a side file's embeddings by component. Empty if it is no textual inversion."""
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
