"""In-flight batching: one thread gives each running request one token in turn."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Literal

from .decoder import KvCache, Lora
from .engine import Engine
from .lora_cache import LoraCache, LoraRequest
from .sampling import Choice, Sampler

_CANCELLATION_CHECK_SECONDS = 0.1
_HOLD_SECONDS = 0.1
_SLOW_STEP_SECONDS = 0.1


@dataclass(eq=False)
class Generation:
    request_id: str
    prompt: list[int]
    max_tokens: int
    end_ids: Sequence[int]
    """These end it, and are not part of it."""
    sampler: Sampler
    report: Callable[["Generation"], None]
    """Called after each token, and once at the end, which may be the same call."""
    is_cancelled: Callable[[], bool]
    stop_words: Sequence[list[int]] = ()
    lora_request: LoraRequest | None = None

    choices: list[Choice] = field(default_factory=list)
    ending: Literal["stop", "length", "cancelled", "error"] | None = None
    error: str = ""
    stopped: bool = False
    lora: Lora | None = None
    cache: KvCache = field(default_factory=KvCache)

    @property
    def tokens(self) -> list[int]:
        return [choice.token for choice in self.choices]


@dataclass(frozen=True)
class _Stop:
    request_id: str


class Executor:
    """For tests, a file `hold` in the model's folder stops it, and `slow` has it take its time."""

    def __init__(
        self, engine: Engine, lora_cache: LoraCache | None, log: Callable[[str], None], folder: Path
    ) -> None:
        self._engine, self._lora_cache, self._log = engine, lora_cache, log
        self._hold, self._slow = folder / "hold", folder / "slow"
        self._inbox: SimpleQueue[Generation | _Stop | None] = SimpleQueue()
        self._active: list[Generation] = []
        self._checked = 0.0
        self._thread = Thread(target=self._run)
        self._thread.start()

    def enqueue(self, generation: Generation) -> None:
        self._inbox.put(generation)

    def stop(self, request_id: str) -> None:
        self._inbox.put(_Stop(request_id))

    def close(self) -> None:
        """Stops the thread, once the requests that it has are finished."""
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._read_inbox() or self._active:
            if self._hold.exists():
                self._log(f"holding {len(self._active)} requests")
                time.sleep(_HOLD_SECONDS)
            else:
                self._step()
                if self._slow.exists():
                    time.sleep(_SLOW_STEP_SECONDS)

    def _read_inbox(self) -> bool:
        """Takes in new requests and cancellations. Returns False once it is closed."""
        while not (self._active and self._inbox.empty()):
            match self._inbox.get():
                case Generation() as generation:
                    self._admit(generation)
                case _Stop(request_id):
                    # Of requests with the same id, the real backend knows only the last.
                    for each in [g for g in self._active if g.request_id == request_id][-1:]:
                        each.stopped = True
                case None:
                    self._inbox.put(None)
                    return False
        return True

    def _admit(self, generation: Generation) -> None:
        engine, length = self._engine, len(generation.prompt)
        self._active.append(generation)
        try:
            if length > engine.max_input_length:
                raise ValueError(
                    f"Prompt length ({length}) exceeds maximum input length "
                    f"({engine.max_input_length})."
                )
            if not all(0 <= token < engine.decoder.vocabulary for token in generation.prompt):
                raise ValueError("Token ID out of range")
            generation.max_tokens = min(generation.max_tokens, engine.max_sequence_length - length)
            # An engine without the LoRA plugin ignores the request's LoRA, and says nothing.
            if self._lora_cache and generation.lora_request:
                generation.lora = self._lora_cache.acquire(generation.lora_request)
        except ValueError as error:
            generation.ending, generation.error = "error", str(error)
            self._report(generation)

    def _step(self) -> None:
        if due := time.monotonic() > self._checked + _CANCELLATION_CHECK_SECONDS:
            self._checked = time.monotonic()
        for generation in list(self._active):
            if generation.stopped or (due and generation.is_cancelled()):
                self._log(f"cancelled request {generation.request_id!r}")
                generation.ending = "cancelled"
                self._report(generation)
        batch = self._active[: self._engine.max_batch_size]
        is_mixed = len({id(generation.lora) for generation in batch}) > 1
        for generation in batch:
            try:
                # The real kernels for several adapters assert this, which can end the server.
                if is_mixed and self._engine.dtype == "float32":
                    raise TypeError("Assertion failed: not support float input/output")
                self._advance(generation)
            except Exception as error:  # one bad request must not end the thread
                generation.ending, generation.error = "error", repr(error)
            self._report(generation)

    def _advance(self, generation: Generation) -> None:
        known, cache = generation.prompt + generation.tokens, generation.cache
        lora = generation.lora or {}
        logits = self._engine.decoder.next_logits(known[cache.length :], cache, lora)
        choice = generation.sampler.choose(logits, known)
        if choice.token in generation.end_ids:
            generation.ending = "stop"
            return
        generation.choices.append(choice)
        known.append(choice.token)
        if any(known[-len(word) :] == word for word in generation.stop_words):
            generation.ending = "stop"
        elif len(generation.choices) >= generation.max_tokens:
            generation.ending = "length"

    def _report(self, generation: Generation) -> None:
        if generation.ending:
            self._active.remove(generation)
            if self._lora_cache and generation.lora_request and generation.lora is not None:
                self._lora_cache.release(generation.lora_request.task)
            if not generation.error:
                count = len(generation.choices)
                self._log(f"generated {count} tokens for request {generation.request_id!r}")
        try:
            generation.report(generation)
        except Exception as error:  # as above
            self._log(f"cannot answer request {generation.request_id!r}: {error}")
