"""One streaming call to another model of the same server, over its HTTP endpoint.

Triton's own way, BLS, deadlocks when one thread starts a stream while another reads one.
"""

import argparse
import json
import os
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

# The longest wait in the engine's queue, or between two tokens.
_PATIENCE_SECONDS = 600


class CallFailed(Exception):
    pass


class Refused(Exception):
    """An engine that works has failed one request, as it would on any other replica."""


class CutShort(CallFailed):
    """Triton drops responses without a word when an HTTP thread is some hundreds behind."""

    def __init__(self, model: str) -> None:
        super().__init__(
            f"The answer of {model} broke off. If Triton is overloaded, raise --http-thread-count."
        )


class Call:
    def __init__(
        self, model: str, inputs: Mapping[str, Any], patience: float = _PATIENCE_SECONDS
    ) -> None:
        """Returns with the first response, and raises if that is an error."""
        endpoint = own_endpoint()
        # A new one each time, since a Triton that is stopping waits for idle connections too.
        self._connection = HTTPConnection(endpoint.host, endpoint.port, patience)
        self._answers = self._ask(model, json.dumps(inputs), endpoint.headers)
        self._first = next(self._answers, None)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._first is not None:
            yield self._first
        yield from self._answers

    def close(self) -> None:
        """Closes the connection, upon which Triton cancels the request."""
        self._answers.close()

    def _ask(self, model: str, body: str, headers: dict[str, str]) -> Generator[Any, None, None]:
        try:
            self._connection.request("POST", f"/v2/models/{model}/generate_stream", body, headers)
            with self._connection.getresponse() as response:
                for line in filter(bytes.strip, response):
                    answer = json.loads(line.removeprefix(b"data: "))
                    if "error" in answer:
                        raise CallFailed(answer["error"])
                    yield answer
        except (OSError, HTTPException, ValueError) as error:
            raise CallFailed(f"The call to {model} failed: {error!r}") from error
        finally:
            self._connection.close()


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    headers: dict[str, str]
    forwarded: str = ""
    """The pattern of the gRPC headers that Triton adds to a request's parameters."""

    def forwards(self, header: str) -> bool:
        pattern = self.forwarded.removeprefix("(?-i)")
        flags = re.IGNORECASE if pattern == self.forwarded else 0
        try:
            return bool(pattern and re.search(pattern, header, flags))
        except re.error:
            # Triton's RE2 takes a few patterns that Python does not.
            return True


@cache
def own_endpoint() -> Endpoint:
    """Returns where this model's server takes HTTP calls, read from its command line."""
    command = Path(f"/proc/{os.getppid()}/cmdline").read_bytes()
    return endpoint_of(os.fsdecode(command).split("\0")[1:])


def endpoint_of(arguments: Sequence[str]) -> Endpoint:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--allow-http", default="true")
    parser.add_argument("--http-address", default="0.0.0.0")
    parser.add_argument("--http-port", type=int, default=8000)
    parser.add_argument("--http-restricted-api", action="append", default=[])
    parser.add_argument("--grpc-header-forward-pattern", default="")
    flags, _ = parser.parse_known_args(arguments)
    if flags.allow_http.lower() not in ("true", "on", "1"):
        raise RuntimeError(
            "Language models need Triton's HTTP endpoint. Start it with --allow-http=true, and "
            "with --http-address=127.0.0.1 if no client may use it."
        )
    headers = {}
    for restriction in flags.http_restricted_api:
        apis, _, header = restriction.partition(":")
        if "inference" in apis.split(","):
            name, _, headers[name] = header.partition("=")
    host = flags.http_address.removeprefix("ipv4:").removeprefix("ipv6:")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return Endpoint(host, flags.http_port, headers, flags.grpc_header_forward_pattern)
