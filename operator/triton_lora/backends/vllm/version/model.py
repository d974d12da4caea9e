"""The engine model: token ids in, and token ids out as vLLM generates them."""

import asyncio
import threading
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .engine import Engine

# Each look at a request is a round trip to Triton's process.
_TICK_SECONDS = 0.5
# The router takes a longer silence for the death of this process.
_HEARTBEAT_SECONDS = 1.0
_RETIRE_SECONDS = 2.0
_FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_DIED = "vLLM's engine process has died. The operator loads it again."


@dataclass
class _Request:
    sender: Any
    answered_at: float = field(default_factory=time.monotonic)

    def send(self, output: Any = None) -> None:
        """Sends one of vLLM's CompletionOutputs, or without one, a sign of life."""
        reason = (output and output.finish_reason) or ""
        tensors = [triton.Tensor("finish_reason", np.array([reason.encode()], np.object_))]
        if output and output.token_ids:
            tensors.append(triton.Tensor("output_ids", np.array(output.token_ids, np.int32)))
        if output and (log_prob := output.cumulative_logprob) is not None:
            tensors.append(triton.Tensor("cum_log_probs", np.array([log_prob], np.float32)))
        self.answered_at = time.monotonic()
        self.sender.send(triton.InferenceResponse(tensors), _FINAL if reason else 0)

    def fail(self, message: str, code: Any) -> None:
        self.sender.send(triton.InferenceResponse(error=triton.TritonError(message, code)), _FINAL)


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._running: dict[asyncio.Task[None], _Request] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        folder = Path(arguments["model_repository"], arguments["model_version"])
        asyncio.run_coroutine_threadsafe(self._start(folder), self._loop).result()

    def finalize(self) -> None:
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()

    def is_ready(self) -> bool:
        """Triton's later releases ask this. For the others, the operator sends `health`."""
        return not self._engine.has_died

    def execute(self, requests: list[Any]) -> None:
        for each in requests:
            inputs = {tensor.name(): tensor.as_numpy().copy() for tensor in each.inputs()}
            request = _Request(each.get_response_sender())
            if self._engine.has_died:
                request.fail(_DIED, triton.TritonError.INTERNAL)
            elif "health" in inputs:
                alive = triton.Tensor("finish_reason", np.array([b"stop"], np.object_))
                request.sender.send(triton.InferenceResponse([alive]), _FINAL)
            else:
                self._loop.call_soon_threadsafe(self._accept, inputs, request)

    async def _start(self, folder: Path) -> None:
        self._engine = Engine(folder)
        self._chores = [asyncio.create_task(each) for each in (self._watch(), self._retire())]

    async def _stop(self) -> None:
        if self._running:
            await asyncio.wait(set(self._running))
        for task in self._chores:
            task.cancel()
        self._engine.close()

    def _accept(self, inputs: dict[str, Any], request: _Request) -> None:
        task = asyncio.create_task(self._answer(inputs, request))
        self._running[task] = request

    async def _answer(self, inputs: dict[str, Any], request: _Request) -> None:
        task, is_answered = asyncio.current_task(), False
        assert task
        try:
            async with aclosing(self._engine.generate(inputs)) as outputs:
                async for output in outputs:
                    if is_answered := bool(output.finish_reason):
                        del self._running[task]
                    request.send(output)
            if not is_answered:
                raise RuntimeError("vLLM ended the answer without a reason.")
        except (asyncio.CancelledError, Exception) as error:
            self._running.pop(task, None)
            if not is_answered:
                request.fail(*self._explain(error))
        finally:
            # Triton unloads a model only when all its senders are gone, and errors form cycles.
            request.sender = None

    def _explain(self, error: BaseException) -> tuple[str, Any]:
        if self._engine.has_died:
            return _DIED, triton.TritonError.INTERNAL
        if isinstance(error, asyncio.CancelledError):
            return "The client cancelled the request.", triton.TritonError.CANCELLED
        code = "INVALID_ARG" if isinstance(error, ValueError) else "INTERNAL"
        return str(error) or repr(error.__cause__), getattr(triton.TritonError, code)

    async def _watch(self) -> None:
        """Stops the requests whose clients have left, also those that still wait."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for task, request in self._running.items():
                if task.cancelling():
                    continue
                if self._engine.has_died or request.sender.is_cancelled():
                    task.cancel()
                elif time.monotonic() - request.answered_at > _HEARTBEAT_SECONDS:
                    request.send()

    async def _retire(self) -> None:
        while True:
            await asyncio.sleep(_RETIRE_SECONDS)
            with suppress(Exception):  # only a dead engine fails, which `health` reports
                await self._engine.retire_adapters()
