"""Unloads all that a Triton has of one adapter."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from triton_lora.decide.deletion import models_to_unload
from triton_lora.tasks import spawn
from triton_lora.triton.client import Triton
from triton_lora.triton.config import alias_target
from triton_lora.triton.errors import TritonError


async def unload(triton: Triton, name: str, loading: Collection[str]) -> None:
    """`loading` has the models that may be loading, which Triton does not list yet."""
    unloaded = await _unload_listed(triton, name)
    await asyncio.gather(*map(triton.unload, sorted(set(loading) - unloaded)))


async def unload_without_waiting(triton: Triton, name: str, loading: Collection[str]) -> None:
    async def unload_when_loaded(model: str) -> None:
        # The load outlasts our deadline, and other adapters must not wait for it.
        with suppress(TritonError):
            await triton.unload(model)

    for model in sorted(set(loading) - await _unload_listed(triton, name)):
        spawn(unload_when_loaded(model))


async def _unload_listed(triton: Triton, name: str) -> set[str]:
    loaded, config = await triton.request_counts(), await triton.config(name)
    models = models_to_unload(name, loaded, config is not None and not alias_target(config))
    for model in models:
        await triton.unload(model)
    return set(models)
