"""Textual inversions that a trainer bundled with a LoRA: new tokens, and their embedding's rows."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.lora.formats.files import read_json
from triton_lora.lora.formats.tensors import StoredTensor, TensorFile, concatenated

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


class Embedding(NamedTuple):
    token: str
    rows: StoredTensor
    is_for_clip: bool

    @property
    def tokens(self) -> list[str]:
        """One for each row, named as diffusers names them. Its pipelines expand the first."""
        count = self.rows.shape[0] if len(self.rows.shape) == 2 else 1
        return [self.token, *(f"{self.token}_{number}" for number in range(1, count))]


def split_embeddings(file: TensorFile) -> tuple[TensorFile, dict[str, list[Embedding]]]:
    """The file without its embeddings, and those by component."""
    others, embeddings = {}, defaultdict(list)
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
            others[name] = tensor
    in_order = {name: tensor for name, tensor in file.tensors.items() if name in others}
    return TensorFile(in_order, file.metadata), embeddings


def new_rows(embeddings: list[Embedding], component: str | None) -> tuple[list[str], StoredTensor]:
    """The tokens of one text encoder, and a row for each."""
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


def add_tokens(tokenizer_folder: Path, tokens: list[str], first_id: int) -> None:
    """Appends tokens to a saved tokenizer, in each file that some release of transformers reads."""
    names = ("tokenizer.json", "vocab.json", "added_tokens.json", "tokenizer_config.json")
    paths = (tokenizer_folder / name for name in names)
    files = {path.name: read_json(path, "CorruptBase") for path in paths if path.is_file()}
    _require_room(_known_tokens(files, tokenizer_folder), tokens, first_id, tokenizer_folder)

    ids = {token: first_id + number for number, token in enumerate(tokens)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
    entries = {ids[token]: {"content": token, "normalized": True, **flags} for token in tokens}
    changed = {}
    if whole := files.get("tokenizer.json"):
        added = [{"id": number, **entry} for number, entry in entries.items()]
        changed["tokenizer.json"] = whole | {"added_tokens": whole.get("added_tokens", []) + added}
    if "vocab.json" in files or "added_tokens.json" in files:
        changed["added_tokens.json"] = files.get("added_tokens.json", {}) | ids
    if "added_tokens_decoder" in (settings := files.get("tokenizer_config.json", {})):
        settings["added_tokens_decoder"] |= {str(number): e for number, e in entries.items()}
        changed["tokenizer_config.json"] = settings
    for name, contents in changed.items():
        text = json.dumps(contents, indent=2, ensure_ascii=False)
        (tokenizer_folder / name).write_text(text + "\n", encoding="utf-8")


def _known_tokens(files: dict[str, Json], folder: Path) -> dict[str, int]:
    whole, settings = files.get("tokenizer.json", {}), files.get("tokenizer_config.json", {})
    try:
        known = files.get("vocab.json", {}) | whole.get("model", {}).get("vocab", {})
        known |= files.get("added_tokens.json", {})
        known |= {each["content"]: each["id"] for each in whole.get("added_tokens", [])}
        known |= {e["content"]: n for n, e in settings.get("added_tokens_decoder", {}).items()}
        return {token: int(number) for token, number in known.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Refusal(
            "CorruptBase",
            f"The base's {folder.name} is not a CLIP tokenizer as transformers saves it, so the "
            "adapter's tokens cannot be added. Download the base again.",
        ) from error


def _require_room(known: dict[str, int], tokens: list[str], first_id: int, folder: Path) -> None:
    if (count := max(known.values(), default=-1) + 1) != first_id:
        raise Refusal(
            "AdapterMismatch",
            f"The adapter's token {tokens[0]!r} needs the id {first_id}, after the last row of the "
            f"embedding, and the base's {folder.name} has {count} tokens. Use a pipeline whose "
            "tokenizer and text encoder agree.",
        )
    for token in tokens:
        if token in known:
            raise Refusal(
                "AdapterMismatch",
                f"The adapter brings an embedding for the token {token!r}, which the base's "
                f"{folder.name} has already. Use the base of training, or rename the token.",
            )
