"""The entry model. Every LLM revision of a server leads here, so all share one process."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .asking import BARE, CANCEL, TICKET, Ask, Piece, read_ask, refuse_unknown, text_of
from .calls import Call, CallFailed, Refused, own_endpoint
from .generation import with_engine, with_llmapi, with_vllm
from .routes import DIGITS, WHICH_REVISION, BadRequest, digest_in, is_selector, read_route
from .text import StopWords

# More requests than any engine runs at once. The rest wait here instead of in its queue.
_THREADS = 1024
_MOST_CANCELLED = 16 * _THREADS
# The gateway takes a long silence for the death of this process.
_HEARTBEAT_SECONDS = 5.0
# Asking whether a client has left is a round trip to Triton's process, as costly as a token.
_CHECK_SECONDS = 0.25
_NAME = re.compile(r"[a-z][-a-z0-9]{0,62}")


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        own_endpoint()
        # A single prompt gains nothing from the tokenizer's own threads.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self._repository = Path(arguments["model_repository"]).parent
        names = (each["name"] for each in json.loads(arguments["model_config"])["input"])
        self._fields = [name for name in names if not is_selector(name)]
        self._threads = ThreadPoolExecutor(_THREADS)
        self._cancelled: dict[int, None] = {}
        """The tickets' hashes, which bound the memory, the oldest first."""

    def finalize(self) -> None:
        self._threads.shutdown()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            inputs = {each.name(): each for each in request.inputs()}
            sender, digest = request.get_response_sender(), digest_in(inputs)
            parameters = json.loads(request.parameters() or "{}")
            # At once, since every thread may be waiting for such an answer.
            if CANCEL in parameters:
                self._cancel(parameters[CANCEL])
                _send(sender, Piece("", "stop"))
            elif digest and inputs["max_tokens"].as_numpy().item() == WHICH_REVISION:
                _send(sender, Piece(digest, "stop"))
            else:
                self._threads.submit(self._answer, inputs, parameters, digest, sender)

    def _cancel(self, ticket: object) -> None:
        # The request itself may not have arrived yet, or may have ended.
        self._cancelled[hash(ticket)] = None
        if len(self._cancelled) > _MOST_CANCELLED:
            del self._cancelled[next(iter(self._cancelled))]

    def _answer(
        self, inputs: Mapping[str, Any], parameters: Mapping[str, Any], digest: str, sender: Any
    ) -> None:
        try:
            # A request that came through an adapter's name has no use for `adapter`.
            fields = [name for name in self._fields if not (digest and name == "adapter")]
            refuse_unknown(parameters, fields, own_endpoint().forwards)
            ask = read_ask(inputs, parameters)
            route = read_route(self._repository, digest or _revision_of(inputs))
            if ask.is_bare and not (route.vllm and route.vllm["lora_modules"]):
                raise BadRequest(f"{BARE} needs a runtime adapter on the backend vllm.")
            generate = with_vllm if route.vllm else with_llmapi if route.llmapi else with_engine
            pieces = generate(self._repository, route, ask)
        except Exception as error:
            _fail(sender, error)
            return
        # The client has its answer before the engine is stopped.
        with closing(pieces):
            try:
                self._relay(pieces, sender, ask, parameters.get(TICKET))
            except Exception as error:
                _fail(sender, error)

    def _relay(self, pieces: Iterator[Piece], sender: Any, ask: Ask, ticket: object) -> None:
        unsent, stop_words = "", StopWords(ask.stop_words)
        sent_at = checked_at = time.monotonic()
        while True:
            if time.monotonic() > checked_at + _CHECK_SECONDS:
                if sender.is_cancelled():
                    break
                checked_at = time.monotonic()
            piece = next(pieces)
            unsent += stop_words.add(piece.text, is_last=bool(piece.finish_reason))
            # A client that leaves is no failure of the revision, so that ends like a stop word.
            has_left = ticket is not None and hash(ticket) in self._cancelled
            reason = "stop" if stop_words.found or has_left else piece.finish_reason
            if reason and ticket is not None:
                reason = json.dumps([reason, *piece.usage])
            if reason or (ask.stream and unsent):
                _send(sender, Piece(unsent, reason, piece.log_prob))
                unsent, sent_at = "", time.monotonic()
            elif ticket is not None and time.monotonic() > sent_at + _HEARTBEAT_SECONDS:
                _send(sender, Piece(""))
                sent_at = time.monotonic()
            if reason:
                return
        _end_with(sender, "The client cancelled the request.", triton.TritonError.CANCELLED)


def _revision_of(inputs: Mapping[str, Any]) -> str:
    """Asks the alias for its revision, so that both ways of calling switch at the same moment."""
    name = text_of(inputs["adapter"].as_numpy().item(), "adapter") if "adapter" in inputs else ""
    if not _NAME.fullmatch(name):
        raise BadRequest("Give the adapter's name as the input `adapter`.")
    try:
        question = {"text_input": "?", "max_tokens": WHICH_REVISION}
        answers = [each.get("text_output") for each in Call(name, question)]
    except CallFailed as failure:
        raise BadRequest(f"{name} is no language model of this server: {failure}") from failure
    if not (answers and re.fullmatch(f"[0-9a-f]{{{DIGITS}}}", str(answers[0]))):
        raise BadRequest(f"{name} is not an adapter.")
    return str(answers[0])


def _send(sender: Any, piece: Piece) -> None:
    outputs = [
        triton.Tensor("text_output", np.array([[piece.text.encode()]], np.object_)),
        triton.Tensor("finish_reason", np.array([[piece.finish_reason.encode()]], np.object_)),
    ]
    if piece.log_prob is not None:
        outputs.append(triton.Tensor("cum_log_probs", np.array([[piece.log_prob]], np.float32)))
    flags = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL if piece.finish_reason else 0
    sender.send(triton.InferenceResponse(outputs), flags)


def _fail(sender: Any, error: Exception) -> None:
    if isinstance(error, BadRequest):
        _end_with(sender, str(error), triton.TritonError.INVALID_ARG)
    elif isinstance(error, Refused):
        _end_with(sender, str(error), triton.TritonError.INTERNAL)
    elif isinstance(error, CallFailed):
        # The engine is gone or overloaded, so another replica may well answer.
        _end_with(sender, str(error), triton.TritonError.UNAVAILABLE)
    else:
        triton.Logger.log_error(f"A request failed: {error!r}")
        _end_with(sender, repr(error), triton.TritonError.INTERNAL)


def _end_with(sender: Any, message: str, code: Any) -> None:
    response = triton.InferenceResponse(error=triton.TritonError(message, code))
    sender.send(response, triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
