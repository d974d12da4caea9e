"""Reads a user's prompts with their greedy completions, and refuses those that cannot be sent."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triton_lora.builder.llm.tokens import Vocabulary
from triton_lora.verification.generations import TEXT, encode_text, greedy_request
from triton_lora.verification.probes import Probe
from triton_lora.verification.samples import invalid_samples

# Every replica generates them all before it gets traffic.
MAX_SAMPLES = 256
MAX_TOKENS = 4096

_SPELLINGS = {
    "text_input": ("text_input", "prompt"),
    "max_tokens": ("max_tokens", "max_new_tokens"),
    TEXT: (TEXT, "completion"),
}
_FORM = '{"text_input": "...", "max_tokens": 8, "text_output": "..."}'


def read_text_samples(
    path: Path, vocabulary: Vocabulary, max_input_length: int, max_sequence_length: int
) -> list[Probe]:
    samples, total, longest_token = [], 0, max(map(len, vocabulary.ids), default=1)
    for number, entry in enumerate(_entries(path), start=1):
        prompt, count, completion = _fields(entry, number)
        total += count
        if number > MAX_SAMPLES or total > MAX_TOKENS:
            raise invalid_samples(
                f"are too many: give at most {MAX_SAMPLES}, with {MAX_TOKENS} max_tokens in all"
            )
        # What goes on beyond this is too long anyway, and tokenising megabytes takes gigabytes.
        length = len(vocabulary.encode(prompt[: longest_token * (max_input_length + 1)]))
        if length > max_input_length or length + count > max_sequence_length:
            raise invalid_samples(
                f"do not fit the engine: number {number} has at least {length} tokens and asks for "
                f"{count}, and it takes {max_input_length} in a prompt and "
                f"{max_sequence_length} in all"
            )
        samples.append(Probe(greedy_request(prompt, count), {}, {TEXT: encode_text(completion)}))
    if not samples:
        raise invalid_samples(f"are empty: give at least one {_FORM}")
    return samples


class _JsonLines(json.JSONDecoder):
    """Reads one object, a list of them, or one after another as in JSON Lines."""

    def decode(self, s: str) -> Iterator[Any]:  # type: ignore[override]
        while s := s.lstrip():
            document, end = self.raw_decode(s)
            if document == []:
                return
            yield from document if isinstance(document, list) else [document]
            s = s[end:]


def _entries(path: Path) -> Iterator[Any]:
    try:
        yield from json.loads(path.read_bytes(), cls=_JsonLines)
    except (ValueError, RecursionError) as error:
        raise invalid_samples(
            f"are not JSON ({error}): for a language model, each is {_FORM}"
        ) from error


def _fields(entry: Any, number: int) -> tuple[str, int, str]:
    given = dict(entry) if isinstance(entry, dict) else {}
    for part in ("inputs", "parameters", "outputs"):
        if isinstance(nested := given.get(part), dict):
            given |= nested
    values = []
    for name, spellings in _SPELLINGS.items():
        value = next((given[each] for each in spellings if each in given), None)
        # Triton's clients write a tensor of one value as [x] or [[x]].
        while isinstance(value, list) and len(value) == 1:
            (value,) = value
        if not (_is_count(value) if name == "max_tokens" else _is_text(value)):
            raise invalid_samples(f"must each be {_FORM}, and number {number} has no usable {name}")
        values.append(value)
    prompt, count, completion = values
    return str(prompt), int(count or 0), str(completion)


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 1 and value % 1 == 0


def _is_text(value: Any) -> bool:
    # JSON can spell half of a surrogate pair, which UTF-8 cannot.
    return (
        isinstance(value, str) and value != "" and value.encode(errors="ignore").decode() == value
    )
