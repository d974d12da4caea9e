"""Yields an answer in pieces. Closing the generator stops the model."""

from collections.abc import Generator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from .asking import Ask, Piece
from .calls import Call, CallFailed, CutShort, Refused
from .lora import call_with_adapter
from .routes import BadRequest, Route
from .text import INCOMPLETE, Detokeniser

_OWN_NAMES = {"top_k": "runtime_top_k", "top_p": "runtime_top_p"}
_FLAGS = ("streaming", "sampling_param_exclude_input_from_output", "return_finish_reason")
# No vocabulary averages more, so a longer prompt is refused before it is tokenised.
_CHARACTERS_PER_TOKEN = 64
_VLLM_RANGES = {
    "temperature": (0, 2),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
}
# Its engine model sends a sign of life every second. Triton never ends a killed model's answers.
_VLLM_SILENCE_SECONDS = 20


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
                kept = tokens[: min(ends, default=0)]
                usage = (len(prompt), count + len(kept) + 1)
                yield Piece(text.add(kept, is_last=True), "stop", log_prob, usage)
                return
            count += len(tokens)
            if count >= limit:
                yield Piece(
                    text.add(tokens, is_last=True), "length", log_prob, (len(prompt), count)
                )
                return
            yield Piece(text.add(tokens), "", log_prob, (len(prompt), count))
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


def with_vllm(repository: Path, route: Route, ask: Ask) -> Generator[Piece, None, None]:
    """Generates with our own engine model, which reads an adapter from the revision's folder."""
    assert route.vllm
    tokenizer = _tokenizer_of(repository, route)
    prompt = _tokenise(tokenizer, route, ask)
    if (last := max(prompt)) >= route.vllm["vocabulary_size"]:
        raise BadRequest(f"The model does not know the token {tokenizer.id_to_token(last)!r}.")
    for name, (low, high) in _VLLM_RANGES.items():
        if not low <= (value := ask.sampling.get(name, low)) <= high:
            raise BadRequest(f"{name} is {value:g}, and must be from {low:g} to {high:g}.")
    has_adapter = route.vllm["lora_modules"] and not ask.is_bare
    inputs = {
        "input_ids": prompt,
        "max_tokens": min(ask.max_tokens, route.max_sequence_length - len(prompt)),
        "streaming": ask.stream or bool(ask.stop_words),
        "return_log_probs": ask.return_log_probs,
        **({"revision": int(route.digest, 16)} if has_adapter else {}),
        **ask.sampling,
    }
    text, count, log_prob = Detokeniser(tokenizer.decode, prompt), 0, None
    with closing(_call_vllm(route, inputs)) as call:
        for answer in call:
            tokens, reason = answer.get("output_ids", []), answer["finish_reason"]
            tokens = tokens if isinstance(tokens, list) else [tokens]
            count, log_prob = count + len(tokens), answer.get("cum_log_probs", log_prob)
            if reason not in ("", "stop", "length"):
                raise CallFailed(f"vLLM ended the answer with {reason}.")
            kept = tokens[:-1] if reason == "stop" else tokens
            yield Piece(text.add(kept, bool(reason)), reason, log_prob, (len(prompt), count))
    raise CutShort(route.engine)


def _call_vllm(route: Route, inputs: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
    try:
        with closing(Call(route.engine, inputs, _VLLM_SILENCE_SECONDS)) as call:
            yield from call
    except CallFailed as failure:
        # Without a cause, the error is the engine's own. If it has died, this raises too.
        if failure.__cause__ is None:
            list(Call(route.engine, {"health": True}, _VLLM_SILENCE_SECONDS))
            raise Refused(failure) from failure
        raise


def with_llmapi(repository: Path, route: Route, ask: Ask) -> Generator[Piece, None, None]:
    """Generates with NVIDIA's llmapi model, which tokenises by itself."""
    if ask.return_log_probs or "repetition_penalty" in ask.sampling:
        raise BadRequest("llmapi has no return_log_probs or repetition_penalty.")
    # For the limits and the usage, so that all backends refuse the same requests in the same words.
    tokenizer = _tokenizer_of(repository, route)
    prompt = _tokenise(tokenizer, route, ask)
    room = route.max_sequence_length - len(prompt)

    def usage(text: str) -> tuple[int, int]:
        return len(prompt), len(tokenizer.encode(text, add_special_tokens=False).ids)

    sampling = {"max_tokens": min(ask.max_tokens, room), **ask.sampling}
    inputs = {
        "text_input": _llmapi_prompt(tokenizer, ask, prompt),
        **dict.fromkeys(_FLAGS, True),
        **{f"sampling_param_{name}": value for name, value in sampling.items()},
    }
    shown = ""
    with closing(Call(route.engine, inputs)) as call:
        # Each response has all the text so far.
        for answer in call:
            text, reason = answer["text_output"], answer["finish_reason"]
            if reason != "None":
                yield Piece(text[len(shown) :], reason, None, usage(text))
                return
            text = text.rstrip(INCOMPLETE)
            # Only a stop word can make this the last piece.
            yield Piece(text[len(shown) :], usage=usage(text if ask.stop_words else ""))
            shown = max(shown, text, key=len)
    raise CutShort(route.engine)


def _llmapi_prompt(tokenizer: Any, ask: Ask, prompt: list[int]) -> str:
    """Returns the text from which llmapi gets these tokens. It always adds the special ones."""
    if ask.add_special_tokens:
        return ask.prompt
    for text in (ask.prompt, ask.prompt.removeprefix(tokenizer.id_to_token(prompt[0]))):
        if tokenizer.encode(text).ids == prompt:
            return text
    raise BadRequest(
        "llmapi always adds the tokenizer's special tokens: leave add_special_tokens on."
    )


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
