"""One streaming call to another model of the same server."""

import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import triton_python_backend_utils as triton


class CallFailed(Exception):
    def __init__(self, error: Any) -> None:
        super().__init__(error.message())
        self.code = error.code()


def tensor(name: str, values: Any, dtype: Any) -> Any:
    return triton.Tensor(name, np.array(values, dtype))


class Call:
    def __init__(self, model: str, inputs: Sequence[Any], outputs: Sequence[str]) -> None:
        """Returns with the first response, and raises if that is an error."""
        self._model, self._outputs, self._id = model, list(outputs), secrets.token_hex(8)
        self._responses = self._send(inputs)
        self._first = next(self._answers(), None)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._first:
            yield self._first
        yield from self._answers()

    def stop(self, inputs: Sequence[Any]) -> None:
        """By TensorRT-LLM's own input, since older python backends cannot cancel a call."""
        deque(self._send(inputs), maxlen=0)

    def finish(self) -> None:
        """Takes the responses that are left, which would otherwise stay in shared memory."""
        deque(self._responses, maxlen=0)

    def _send(self, inputs: Sequence[Any]) -> Iterator[Any]:
        request = triton.InferenceRequest(
            request_id=self._id,
            model_name=self._model,
            inputs=list(inputs),
            requested_output_names=self._outputs,
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU),
        )
        # Triton's iterator starts again from the first response whenever a loop takes it up.
        return (response for response in request.exec(decoupled=True))

    def _answers(self) -> Iterator[dict[str, Any]]:
        for response in self._responses:
            if response.has_error():
                raise CallFailed(response.error())
            if tensors := response.output_tensors():
                yield {each.name(): each.as_numpy().copy() for each in tensors}
