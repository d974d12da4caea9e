"""Reads a revision's tokenizer and settings from the model store, once for each revision."""

import asyncio
import json
import tempfile
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from triton_lora.api.model import Json
from triton_lora.api.recipe import Recipe
from triton_lora.errors import TritonLoraError
from triton_lora.gateway.directory import Directory
from triton_lora.gateway.errors import RevisionFailed, Unavailable
from triton_lora.gateway.routing import Route
from triton_lora.identity.manifests import Bundle, StoredFile
from triton_lora.lora.companions import TOKENIZER, VOCABULARY
from triton_lora.store.model_store import ModelStore

Files = Mapping[str, StoredFile]

CONFIG = "config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SENTENCE_CONFIG = "sentence_bert_config.json"
LIBRARY_CONFIG = "config_sentence_transformers.json"
_SETTINGS = (CONFIG, TOKENIZER_CONFIG, SENTENCE_CONFIG, LIBRARY_CONFIG)
_TEMPLATE = "chat_template.jinja"
# The largest public tokenizer has half of this.
_LARGEST_FILE = 2**26
# These say nothing about the files.
_PASSING = (TritonLoraError, OSError, MemoryError)
_RETRY_SECONDS = 2.0


@dataclass(frozen=True, eq=False)
class Tokens:
    """What transformers makes of a tokenizer's files. Revisions with equal files share it."""

    tokenizer: Any
    """A `tokenizers.Tokenizer`."""
    special: dict[str, str]
    """The tokens that a chat template can name, such as `bos_token`."""
    padding: int
    truncation_side: str
    _cutting: dict[int, Any] = field(default_factory=dict)

    def cutting_at(self, length: int) -> Any:
        """Returns a copy of the tokenizer that cuts texts. That is a setting, not an argument."""
        if length not in self._cutting:
            copy = type(self.tokenizer).from_str(self.tokenizer.to_str())
            copy.enable_truncation(length, direction=self.truncation_side)
            self._cutting[length] = copy
        return self._cutting[length]


@dataclass(frozen=True, eq=False)
class TextFiles:
    tokens: Tokens
    template: str | None
    sides: list[dict[str, Any]]
    """The JSON files of the adapter, of its stack, and last of the base."""

    @property
    def base_config(self) -> Json:
        return dict(self.sides[-1].get(CONFIG, {}))

    def settings(self, name: str) -> Json:
        """Returns the adapter's file of this name, or else the base's."""
        return next((dict(e[name]) for e in self.sides if isinstance(e.get(name), dict)), {})


class Library:
    def __init__(self, directory: Directory, store: Callable[[], ModelStore]) -> None:
        self._directory, self._store = directory, store
        self._reads: dict[str, asyncio.Task[TextFiles]] = {}
        self._tokens: WeakValueDictionary[object, Tokens] = WeakValueDictionary()
        # transformers' imports are not safe from two threads, and each read may take much memory.
        self._turn = asyncio.Lock()
        directory.on_change.append(self._forget_unused)

    async def files_of(self, route: Route) -> TextFiles:
        key = route.label
        if key not in self._reads:
            self._reads[key] = asyncio.create_task(self._read(route))
        read = self._reads[key]
        try:
            return read.result() if read.done() else await asyncio.shield(read)
        except _PASSING as error:
            raise Unavailable(f"Its tokenizer cannot be read from the store: {error}") from None
        except _Unreadable as error:
            message = f"The tokenizer or settings of revision {key} cannot be read: {error}"
            raise RevisionFailed(500, "model_failed", message) from error.with_traceback(None)

    def _forget_unused(self) -> None:
        revisions = [each for e in self._directory.adapters.values() for each in e.revisions]
        used = {key for each in revisions for key in (each.id, each.recipe.base)}
        self._reads = {key: read for key, read in self._reads.items() if key in used}

    async def _read(self, route: Route) -> TextFiles:
        try:
            async with self._turn:
                return await asyncio.to_thread(self._load, route.revision.recipe, route.is_bare)
        except _PASSING:
            # Not at once, or each replica that a request tries would wait for the store again.
            asyncio.get_running_loop().call_later(
                _RETRY_SECONDS, self._reads.pop, route.label, None
            )
            raise

    def _load(self, recipe: Recipe, is_bare: bool) -> TextFiles:
        store, stack = self._store(), [] if is_bare else recipe.adapters
        sides = [store.require("adapters", each, Bundle).files for each in stack]
        sides.append(store.require("bases", recipe.base, Bundle).files)

        def read(file: StoredFile) -> bytes:
            if file.size > _LARGEST_FILE:
                raise ValueError(f"{Path(file.key).name} has more than {_LARGEST_FILE} bytes")
            return store.read_file(file).removeprefix(BOM_UTF8)

        try:
            settings = [{n: json.loads(read(e[n])) for n in _SETTINGS if n in e} for e in sides]
            files = _tokenizer_files(sides, is_resized="vocab_size" in recipe.fit.graph)
            sentence: Json = next(
                (each[SENTENCE_CONFIG] for each in settings if SENTENCE_CONFIG in each), {}
            )
            key = (*sorted((n, e.sha256) for n, e in files.items()), sentence.get("do_lower_case"))
            if (tokens := self._tokens.get(key)) is None:
                tokens = self._tokens[key] = _load_tokens(read, files, bool(key[-1]))
            templates = (
                read(side[_TEMPLATE]).decode() if _TEMPLATE in side else _template_in(own)
                for side, own in zip(sides, settings, strict=True)
            )
            return TextFiles(tokens, next(filter(None, templates), None), settings)
        except _PASSING:
            raise
        except Exception as error:  # the files are a user's, and each library has its own errors
            raise _Unreadable(f"{error!s:.300}") from None


class _Unreadable(Exception):
    pass


def _tokenizer_files(sides: Sequence[Files], is_resized: bool) -> dict[str, StoredFile]:
    """Returns the files as a merge would write them. Those of two tokenizers never mix."""
    own = [{n: file for n, file in side.items() if TOKENIZER.fullmatch(n)} for side in sides]
    whole = [each for each in own if any(map(VOCABULARY.fullmatch, each))]
    if not whole:
        raise ValueError("neither the adapter nor the base has a tokenizer. Save one with either")
    chosen = whole[0]
    if is_resized:
        # In a stack, the adapter that added tokens need not be the first.
        chosen = max(whole[:-1] or whole, key=lambda e: sum(file.size for file in e.values()))
    files = chosen | (own[0] if own[0] not in whole else {})
    # Where the tokenizer's config names no class, the model's type does.
    return files | {name: file for name, file in sides[-1].items() if name == CONFIG}


def _load_tokens(read: Callable[[StoredFile], bytes], files: Files, lowers_case: bool) -> Tokens:
    from tokenizers import normalizers
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        for name, file in files.items():
            Path(folder, name).write_bytes(read(file))
        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except OSError as error:  # transformers raises it for a file that is missing or damaged
            raise ValueError(error) from error
    tokenizer = loaded.backend_tokenizer
    # A tokenizer that was saved after training remembers both.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if lowers_case:
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    special = {name: e for name, e in loaded.special_tokens_map.items() if isinstance(e, str)}
    return Tokens(tokenizer, special, loaded.pad_token_id or 0, loaded.truncation_side)


def _template_in(settings: Json) -> str | None:
    stated = settings.get(TOKENIZER_CONFIG, {}).get("chat_template")
    if isinstance(stated, list):
        stated = {each["name"]: each["template"] for each in stated}.get("default")
    return stated if isinstance(stated, str) else None
