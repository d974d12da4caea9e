"""Prometheus metrics for each adapter."""

import time
from collections.abc import Container
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Histogram

from triton_lora.gateway.answers import Usage

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


@dataclass
class Tally:
    """What one request adds to the metrics."""

    adapter: str = ""
    """Empty unless the pool has it, so that no client can make new series."""
    endpoint: str = ""
    status: int | None = None
    started: float = field(default_factory=time.perf_counter)
    first_token_seconds: float | None = None
    tokens: tuple[int, int] = (0, 0)

    def first_token(self) -> None:
        self.first_token_seconds = time.perf_counter() - self.started

    def usage(self, prompt: int, completion: int = 0) -> Usage:
        self.tokens = (prompt, completion)
        total = prompt + completion
        return Usage(prompt_tokens=prompt, completion_tokens=completion, total_tokens=total)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._adapters: set[str] = set()
        self._requests = Counter(
            "triton_lora_gateway_requests",
            "Requests by their HTTP status. 499 is a client that left.",
            ["adapter", "endpoint", "code"],
            registry=registry,
        )
        self._seconds = Histogram(
            "triton_lora_gateway_request_duration_seconds",
            "The time until the end of a successful answer.",
            ["adapter", "endpoint"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._first_token = Histogram(
            "triton_lora_gateway_first_token_seconds",
            "The time until the first piece of a streamed answer.",
            ["adapter"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._tokens = Counter(
            "triton_lora_gateway_tokens",
            "The tokens of prompts and of completions.",
            ["adapter", "kind"],
            registry=registry,
        )

    def record(self, tally: Tally) -> None:
        adapter = tally.adapter
        self._adapters.add(adapter)
        self._requests.labels(adapter, tally.endpoint, tally.status).inc()
        if tally.status == 200:
            seconds = time.perf_counter() - tally.started
            self._seconds.labels(adapter, tally.endpoint).observe(seconds)
        if tally.first_token_seconds is not None:
            self._first_token.labels(adapter).observe(tally.first_token_seconds)
        for kind, count in zip(("prompt", "completion"), tally.tokens, strict=True):
            if count:
                self._tokens.labels(adapter, kind).inc(count)

    def keep_only(self, adapters: Container[str]) -> None:
        for adapter in [each for each in self._adapters if each and each not in adapters]:
            self._adapters.remove(adapter)
            for metric in (self._requests, self._seconds, self._first_token, self._tokens):
                metric.remove_by_labels({"adapter": adapter})
