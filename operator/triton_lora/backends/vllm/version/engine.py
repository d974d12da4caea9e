"""Generates tokens with vLLM, for the base or for one of the repository's adapters."""

import itertools
import json
import math
from collections.abc import AsyncGenerator, Mapping
from contextlib import AsyncExitStack, aclosing
from functools import lru_cache
from pathlib import Path
from typing import Any

from .files import ADAPTER_FOLDER, SETTINGS_FILE, SETTINGS_FORMAT
from .slots import Slots
from .startup import guard_children, start_vllm

_SAMPLING = ("temperature", "top_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class Engine:
    def __init__(self, folder: Path) -> None:
        settings = json.loads((folder / SETTINGS_FILE).read_bytes())
        if settings["format"] > SETTINGS_FORMAT:
            raise RuntimeError(
                "The operator is newer than the sidecar: update the sidecar's image."
            )
        self._folder, self._settings = folder, settings
        self._vllm = start_vllm(folder, settings["arguments"])
        self._guard = guard_children()
        self._count = itertools.count()
        self._slots = None
        if slots := settings["arguments"].get("max_loras"):
            self._slots = Slots(slots, self._add, self._vllm.remove_lora)

    @property
    def has_died(self) -> bool:
        return bool(self._vllm.errored)

    def close(self) -> None:
        self._vllm.shutdown()
        self._guard.kill()
        self._guard.wait()

    async def retire_adapters(self) -> None:
        if self._slots:
            await self._slots.retire()

    async def generate(self, inputs: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
        """Yields vLLM's CompletionOutputs, each with the new tokens alone."""
        prompt, sampling, adapter = self._prompt(inputs), self._sampling(inputs), None
        async with AsyncExitStack() as held:
            if self._slots:
                # On a CPU, a request without any adapter gets another's if they share a batch.
                folder = self._folder / ADAPTER_FOLDER
                if "revision" in inputs:
                    folder = _adapter_folder(self._folder.parent, inputs["revision"].item())
                adapter = _lora_request(
                    await held.enter_async_context(self._slots.using(folder)), folder
                )
            elif "revision" in inputs:
                raise ValueError("This engine is a merged model, and takes no adapter.")
            outputs = self._vllm.generate(
                prompt, sampling, str(next(self._count)), lora_request=adapter
            )
            async with aclosing(outputs):
                async for output in outputs:
                    yield output.outputs[0]

    async def _add(self, number: int, folder: Path) -> None:
        await self._vllm.add_lora(_lora_request(number, folder))

    def _prompt(self, inputs: Mapping[str, Any]) -> Any:
        from vllm.inputs import tokens_input

        ids, size = inputs.get("input_ids"), self._settings["vocabulary_size"]
        # A token without a row would end the engine, and vLLM checks only with a tokenizer.
        if ids is None or not ids.size or ids.min() < 0 or ids.max() >= size:
            raise ValueError(f"input_ids must hold tokens from 0 to {size - 1}.")
        return tokens_input(ids.tolist())

    def _sampling(self, inputs: Mapping[str, Any]) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        names = (*_SAMPLING, "max_tokens", "top_k", "seed")
        given = {name: inputs[name].item() for name in names if name in inputs}
        if not all(map(math.isfinite, given.values())):
            raise ValueError("Each sampling setting must be a finite number.")
        if given.get("top_k") == 1:
            given["temperature"] = 0.0
        if "seed" in given:
            given["seed"] %= 2**63
        return SamplingParams(
            **given,
            logprobs=0 if inputs.get("return_log_probs") else None,
            stop_token_ids=[
                e for e in self._settings["end_ids"] if e < self._settings["vocabulary_size"]
            ],
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA
            if inputs.get("streaming")
            else RequestOutputKind.FINAL_ONLY,
        )


def _lora_request(number: int, folder: Path) -> Any:
    from vllm.lora.request import LoRARequest

    return LoRARequest(lora_name=str(number), lora_int_id=number, lora_path=str(folder))


def _adapter_folder(engine: Path, revision: int) -> Path:
    """Finds a revision by its digest. That is a number, so no client can name a path."""
    # Two adapters with one digest have equal files, and the one that was found may have left.
    if not (folder := _find(engine, revision)).exists():
        _find.cache_clear()
        return _find(engine, revision)
    return folder


@lru_cache(maxsize=4096)
def _find(engine: Path, revision: int) -> Path:
    for route in engine.parent.glob(f"*--{revision:012x}/1/route.json"):
        if json.loads(route.read_bytes())["engine"] == engine.name:
            return route.with_name(ADAPTER_FOLDER)
    raise ValueError(f"This engine has no revision {revision:012x}.")
