"""Yields an answer in pieces. Closing the generator stops the model."""

from collections.abc import Generator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from .asking import Ask, Piece
from .calls import Call, CutShort
from .lora import call_with_adapter
from .routes import BadRequest, Route
from .text import INCOMPLETE, Detokeniser

_OWN_NAMES = {"top_k": "runtime_top_k", "top_p": "runtime_top_p"}
_FLAGS = ("streaming", "sampling_param_exclude_input_from_output", "return_finish_reason")
# No vocabulary averages more, so a longer prompt is refused before it is tokenised.
_CHARACTERS_PER_TOKEN = 64


def with_engine(repository: Path, route: Route, ask: Ask) -> Generator[Piece, None, None]:
    """Generates with a compiled engine: tokens in and tokens out."""
    tokenizer = _tokenizer_of(repository, route)
    prompt = _tokenise(tokenizer, route, ask)
    limit = min(ask.max_tokens, route.max_sequence_length - len(prompt))
    inputs = _inputs(route, ask, prompt, limit)
    if route.task_id is None:
        call = Call(route.engine, inputs)
    else:
        call = call_with_adapter(repository, route, inputs)
    text, count, log_prob = Detokeniser(tokenizer.decode, prompt), 0, None
    with closing(call):
        for answer in call:
            tokens = _tokens_of(answer)
            # A response without tokens has 0 there.
            if ask.return_log_probs and (tokens or log_prob is None):
                log_prob = answer["cum_log_probs"]
            ends = [at for at, token in enumerate(tokens) if token in route.end_ids]
            # The engine knows only the first kind of end token, and sends nothing in its place.
            if ends or not tokens:
                yield Piece(text.add(tokens[: min(ends, default=0)], True), "stop", log_prob)
                return
            count += len(tokens)
            if count >= limit:
                yield Piece(text.add(tokens, is_last=True), "length", log_prob)
                return
            yield Piece(text.add(tokens), "", log_prob)
    raise CutShort(route.engine)


def _tokens_of(answer: dict[str, Any]) -> list[int]:
    """Returns a response's tokens. Triton writes a tensor of one element as a number."""
    tokens = answer["output_ids"]
    return (tokens if isinstance(tokens, list) else [tokens])[: answer["sequence_length"]]


def _inputs(route: Route, ask: Ask, prompt: list[int], limit: int) -> dict[str, Any]:
    return {
        "input_ids": prompt,
        "input_lengths": len(prompt),
        "request_output_len": limit,
        # Always, so that stop words and a cancellation take effect at the next token.
        "streaming": True,
        "return_log_probs": ask.return_log_probs,
        **({"end_id": route.end_ids[0]} if route.end_ids else {}),
        **{_OWN_NAMES.get(name, name): value for name, value in ask.sampling.items()},
    }


def with_llmapi(repository: Path, route: Route, ask: Ask) -> Generator[Piece, None, None]:
    """Generates with NVIDIA's llmapi model, which tokenises by itself."""
    if ask.return_log_probs or not ask.add_special_tokens or "repetition_penalty" in ask.sampling:
        raise BadRequest(
            "llmapi has no return_log_probs, add_special_tokens or repetition_penalty."
        )
    # Only for the limits, so that both backends refuse the same requests in the same words.
    room = route.max_sequence_length - len(_tokenise(_tokenizer_of(repository, route), route, ask))
    sampling = {"max_tokens": min(ask.max_tokens, room), **ask.sampling}
    inputs = {
        "text_input": ask.prompt,
        **dict.fromkeys(_FLAGS, True),
        **{f"sampling_param_{name}": value for name, value in sampling.items()},
    }
    shown = ""
    with closing(Call(route.engine, inputs)) as call:
        # Each response has all the text so far.
        for answer in call:
            text, reason = answer["text_output"], answer["finish_reason"]
            if reason != "None":
                yield Piece(text[len(shown) :], reason)
                return
            text = text.rstrip(INCOMPLETE)
            yield Piece(text[len(shown) :])
            shown = max(shown, text, key=len)
    raise CutShort(route.engine)


@lru_cache(maxsize=16)
def _read_tokenizer(path: Path) -> Any:
    tokenizer = Tokenizer.from_file(str(path))
    # A tokenizer that was saved after training remembers both.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _tokenizer_of(repository: Path, route: Route) -> Any:
    folder = repository / route.engine / "1"
    return _read_tokenizer((folder / "checkpoint" if route.llmapi else folder) / "tokenizer.json")


def _tokenise(tokenizer: Any, route: Route, ask: Ask) -> list[int]:
    most = min(route.max_input_length, route.max_sequence_length - 1)
    if len(ask.prompt) > most * _CHARACTERS_PER_TOKEN:
        raise _too_long(f"more than {most}", most, route)
    # Unlike `encode`, this lets other requests' threads run meanwhile.
    (encoded,) = tokenizer.encode_batch([ask.prompt], add_special_tokens=ask.add_special_tokens)
    if not (length := len(encoded.ids)):
        raise BadRequest("text_input is empty.")
    if length > most:
        raise _too_long(str(length), most, route)
    return list(encoded.ids)


def _too_long(count: str, most: int, route: Route) -> BadRequest:
    longest = route.max_sequence_length
    cause = (
        f"The engine's maxSequenceLength is {longest}, with the answer."
        if most == longest - 1
        else "That is the engine's longest input, which maxNumTokens sets."
    )
    return BadRequest(f"text_input has {count} tokens, and may have at most {most}. {cause}")
