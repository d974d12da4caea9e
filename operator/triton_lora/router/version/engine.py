"""Generates with a compiled engine: tokens in and tokens out."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from .asking import Ask, Piece
from .calls import Call, CutShort
from .lora import call_with_adapter
from .prompts import tokenise, tokenizer_of
from .routes import Route
from .text import Detokeniser

_OWN_NAMES = {"top_k": "runtime_top_k", "top_p": "runtime_top_p"}


def generate(repository: Path, route: Route, ask: Ask) -> Generator[Piece, None, None]:
    """Yields the answer in pieces. Closing the generator stops the engine."""
    tokenizer = tokenizer_of(repository, route)
    prompt = tokenise(tokenizer, route, ask)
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
