"""Generates with a TensorRT-LLM engine: tokens in and tokens out."""

from collections.abc import Generator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from .asking import Ask, Piece
from .calls import Call, tensor
from .lora import call_with_adapter
from .routes import BadRequest, Route
from .text import Detokeniser

# No vocabulary averages more, so a longer prompt is refused before it is tokenised.
_CHARACTERS_PER_TOKEN = 64
_SAMPLING = {
    "top_k": ("runtime_top_k", np.int32),
    "top_p": ("runtime_top_p", np.float32),
    "seed": ("seed", np.uint64),
}


@lru_cache(maxsize=16)
def _tokenizer(repository: Path, engine: str) -> Any:
    tokenizer = Tokenizer.from_file(str(repository / engine / "1" / "tokenizer.json"))
    # A tokenizer that was saved after training remembers both.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def generate(repository: Path, route: Route, ask: Ask) -> Generator[Piece, None, None]:
    """Closing it stops the engine."""
    tokenizer = _tokenizer(repository, route.engine)
    prompt = _tokenise(tokenizer, route, ask)
    limit = min(ask.max_tokens, route.max_sequence_length - len(prompt))
    inputs = _inputs(route, ask, prompt, limit)
    outputs = ["output_ids", "sequence_length", *["cum_log_probs"] * ask.return_log_probs]

    def start(more: Sequence[Any]) -> Call:
        return Call(route.engine, [*inputs, *more], outputs)

    call = start([]) if route.task_id is None else call_with_adapter(repository, route, start)
    text, count, log_prob = Detokeniser(tokenizer.decode, prompt), 0, None
    is_running = True
    try:
        for answer in call:
            tokens = answer["output_ids"].ravel()[: answer["sequence_length"].item()].tolist()
            if ask.return_log_probs:
                log_prob = answer["cum_log_probs"].item()
            # The engine stops by itself only at the first kind of end token, and does not send it.
            if ends := [at for at, token in enumerate(tokens) if token in route.end_ids]:
                yield Piece(text.add(tokens[: ends[0]], is_last=True), "stop", log_prob)
                return
            count += len(tokens)
            if count >= limit:
                is_running = False
                yield Piece(text.add(tokens, is_last=True), "length", log_prob)
                return
            yield Piece(text.add(tokens), "", log_prob)
        is_running = False
        yield Piece(text.add([], is_last=True), "stop", log_prob)
    finally:
        if is_running:
            call.stop([*inputs[:3], tensor("stop", [[True]], np.bool_)])
        call.finish()


def _tokenise(tokenizer: Any, route: Route, ask: Ask) -> list[int]:
    most = min(route.max_input_length, route.max_sequence_length - 1)
    if len(ask.prompt) <= most * _CHARACTERS_PER_TOKEN:
        # Unlike `encode`, this lets other requests' threads run meanwhile.
        (encoded,) = tokenizer.encode_batch([ask.prompt], add_special_tokens=ask.add_special_tokens)
        if not encoded.ids:
            raise BadRequest("text_input is empty.")
        if len(encoded.ids) <= most:
            return list(encoded.ids)
    raise BadRequest(f"text_input has more than {most} tokens, which is the engine's limit.")


def _inputs(route: Route, ask: Ask, prompt: list[int], limit: int) -> list[Any]:
    """The three that every request needs come first."""
    inputs = [
        tensor("input_ids", [prompt], np.int32),
        tensor("input_lengths", [[len(prompt)]], np.int32),
        tensor("request_output_len", [[limit]], np.int32),
        # Always, so that stop words and a cancellation take effect at the next token.
        tensor("streaming", [[True]], np.bool_),
        *(tensor("end_id", [[first]], np.int32) for first in route.end_ids[:1]),
    ]
    if ask.return_log_probs:
        inputs.append(tensor("return_log_probs", [[True]], np.bool_))
    for name, value in ask.sampling.items():
        own_name, dtype = _SAMPLING.get(name, (name, np.float32))
        inputs.append(tensor(own_name, [[value]], dtype))
    return inputs
