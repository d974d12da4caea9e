"""Renders chat templates in worker processes, with limits on time and memory."""

import asyncio
import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from weakref import WeakValueDictionary

from triton_lora.api.model import Json
from triton_lora.gateway import template_worker
from triton_lora.gateway.errors import RequestError, RevisionFailed

RENDER_SECONDS = 2.0
_WORKERS = 2
# JSON spells one character in up to twelve.
_LONGEST_LINE = 12 * template_worker.LONGEST_PROMPT + 2**10
_Process = asyncio.subprocess.Process


class Templates:
    def __init__(self) -> None:
        # Last in, first out: the second worker starts only when the first is busy.
        self._idle: asyncio.LifoQueue[_Process | None] = asyncio.LifoQueue()
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        for _ in range(_WORKERS):
            self._idle.put_nowait(None)

    async def render(
        self, template: str, messages: Sequence[Json], special: Mapping[str, str]
    ) -> str:
        # A template has one worker at a time, so that a slow one does not hold up the others.
        turn = self._turns.setdefault(template, asyncio.Lock())
        await turn.acquire()
        # A client that leaves must not leave its answer in the worker's pipe for the next one.
        asking = asyncio.create_task(self._ask(json.dumps([template, messages, special])))
        asking.add_done_callback(lambda _: turn.release())
        answer = await asyncio.shield(asking)
        if "refusal" in answer:
            message = f"The model's chat template refuses the messages: {answer['refusal']}"
            raise RevisionFailed(400, "invalid_value", message, "messages")
        if "fault" in answer:
            message = f"The model's chat template fails: {answer['fault']}. Correct the template."
            raise RevisionFailed(500, "model_failed", message)
        return str(answer["text"])

    async def close(self) -> None:
        for _ in range(_WORKERS):
            await _end(await self._idle.get())

    async def _ask(self, question: str) -> Json:
        worker = await self._idle.get()
        try:
            if worker is None or worker.returncode is not None:
                worker = await _start()
            assert worker.stdin
            assert worker.stdout
            async with asyncio.timeout(RENDER_SECONDS):
                worker.stdin.write(question.encode() + b"\n")
                answer: Json = json.loads(await worker.stdout.readline())
                return answer
        except (TimeoutError, ValueError):
            await _end(worker)
            return {"fault": f"it takes more than {RENDER_SECONDS:g} s, or too much memory"}
        finally:
            self._idle.put_nowait(worker)


async def _start() -> _Process:
    # It gets none of the gateway's keys.
    kept = {name: os.environ[name] for name in ("PYTHONPATH", "TZ") if name in os.environ}
    worker = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", template_worker.__name__),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=kept | {"TRANSFORMERS_VERBOSITY": "error", "OPENBLAS_NUM_THREADS": "1"},
        limit=_LONGEST_LINE,
    )
    assert worker.stdout
    if not await worker.stdout.readline():
        raise RequestError(500, "internal_error", "Cannot render templates. See the gateway's log.")
    return worker


async def _end(worker: _Process | None) -> None:
    if worker and worker.returncode is None:
        with suppress(ProcessLookupError):
            worker.kill()
        await worker.wait()
