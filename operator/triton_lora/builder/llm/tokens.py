"""A model's tokenizer, used as the router uses it, and the tokens that end an answer."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.lora.formats.files import read_json, require_contents

TOKENIZER_FILE = "tokenizer.json"


class Vocabulary:
    def __init__(self, folder: Path, owner: str = "base") -> None:
        self.folder, self.path = folder, folder / TOKENIZER_FILE
        if not self.path.is_file():
            raise Refusal(
                "TokenizerMissing",
                f"The {owner} has no {TOKENIZER_FILE}, without which it cannot take text. Add "
                "it: AutoTokenizer.from_pretrained(...).save_pretrained(...) writes one.",
            )
        require_contents(self.path, "CorruptTokenizer")
        try:
            # Some editors add a byte order mark, which the library does not take.
            self._text = self.path.read_text(encoding="utf-8-sig")
            self._tokenizer = Tokenizer.from_str(self._text)
        except Exception as error:  # the library raises nothing narrower
            raise Refusal(
                "CorruptTokenizer",
                f"The {owner}'s {TOKENIZER_FILE} cannot be read: {error!s:.200}. Save it again.",
            ) from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.ids: dict[str, int] = self._tokenizer.get_vocab()

    def write(self, folder: Path) -> Path:
        (folder / TOKENIZER_FILE).write_text(self._text, encoding="utf-8")
        return folder / TOKENIZER_FILE

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=True).ids)

    def decode(self, tokens: tuple[int, ...]) -> str:
        """Returns the tokens' text, without the special ones."""
        return str(self._tokenizer.decode(list(tokens)))

    def role(self, name: str) -> str | None:
        token = named_token(self.folder, name)
        return token if token in self.ids else None

    def end_ids(self) -> list[int]:
        """Returns the tokens at which transformers stops, or else the tokenizer's end token."""
        for name in ("generation_config.json", "config.json"):
            stated: Any = _settings(self.folder / name).get("eos_token_id")
            listed = stated if isinstance(stated, list) else [stated]
            if ids := [each for each in listed if type(each) is int and each >= 0]:
                return ids
        return [self.ids[token]] if (token := self.role("eos_token")) else []


def named_token(folder: Path, role: str) -> str | None:
    """Returns the token that tokenizer_config.json names as, say, `eos_token`."""
    token = _settings(folder / "tokenizer_config.json").get(role)
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _settings(path: Path) -> Json:
    return read_json(path, "CorruptTokenizer") if path.is_file() else {}
