"""One streaming call to another model of the same server, over its HTTP endpoint.

Triton's own way, BLS, deadlocks when one thread starts a stream while another reads one.
"""

import json
from collections.abc import Generator, Iterator, Mapping
from http.client import HTTPConnection, HTTPException
from typing import Any

from .endpoint import own_endpoint

# The longest wait in the engine's queue, or between two tokens.
_PATIENCE_SECONDS = 600


class CallFailed(Exception):
    pass


class CutShort(CallFailed):
    """Triton drops responses without a word when an HTTP thread is some hundreds behind."""

    def __init__(self, model: str) -> None:
        super().__init__(
            f"The answer of {model} broke off. If Triton is overloaded, raise --http-thread-count."
        )


class Call:
    def __init__(self, model: str, inputs: Mapping[str, Any]) -> None:
        """Returns with the first response, and raises if that is an error."""
        endpoint = own_endpoint()
        # A new one each time, since a Triton that is stopping waits for idle connections too.
        self._connection = HTTPConnection(endpoint.host, endpoint.port, _PATIENCE_SECONDS)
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
