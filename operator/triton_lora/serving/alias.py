"""Switches an adapter's alias on one replica. docs/architecture.md explains each step."""

import asyncio

from triton_lora.api.model import Json
from triton_lora.decide.actions import ModelRef
from triton_lora.decide.observation import AliasState
from triton_lora.errors import TritonLoraError
from triton_lora.identity.names import trial_alias
from triton_lora.identity.signature import Signature
from triton_lora.serving.models import Models, StoredModel
from triton_lora.serving.server import Server
from triton_lora.serving.verification import probe
from triton_lora.triton.config import (
    ALIAS_FILES,
    alias_config,
    alias_revision,
    alias_target,
    reloadable,
    signature_of,
)
from triton_lora.triton.errors import NoAnswer, TritonError, is_disconnection


class Alias:
    """An adapter's name on one replica, for the duration of one action."""

    def __init__(
        self, replica: Server, name: str, lock: asyncio.Lock, parts: str | None = None
    ) -> None:
        self.state: AliasState | None = None
        """Set once this action has reloaded or unloaded it."""
        self._replica, self._triton, self._name = replica, replica.triton, name
        self._parts = parts
        self._lock = lock

    async def drop_if_dormant(self) -> None:
        """An alias that lost its target is not listed, and would return with it, unprobed."""
        async with self._lock:
            if await self._triton.config(self._name) is None:
                await self._triton.unload(self._name)

    async def withdraw(self) -> None:
        await self._triton.unload(self._name)
        # An unload waits for a running load, so no switch of ours can land after it.
        self.state = "settled"

    async def switch(self, store: Models, model: ModelRef) -> None:
        stored, trial, pod = (
            await store.model(model),
            trial_alias(self._name),
            self._replica.name,
        )
        config = alias_config(trial, model.name, stored.own.artifact.signature, model.revision.id)
        # An alias would load a missing target by itself, and nobody would have probed it.
        if not await self._triton.is_loaded(model.name):
            raise TritonError("FlipFailed", f"{model.name} has left pod {pod}.")
        try:
            # A failed reload takes the serving alias down, so fail under another name first.
            try:
                await self._triton.load_inline(trial, config, ALIAS_FILES)
                await probe(self._replica, trial, model, stored)
            finally:
                # A load that returns an error may have taken effect too.
                await self._triton.unload(trial)
            async with self._lock:
                await self._switch(model, stored)
        except TritonError as error:
            await store.check()
            message = f"Pod {pod} did not switch to {model.name}: {error}"
            raise TritonError("FlipFailed", message) from error

    async def switch_back(self, model: ModelRef) -> None:
        """Switches to a model that has served on this replica, and asks the store for nothing.

        There is no trial: the alias is made from the loaded model's own config, so it fits. Triton
        may still look at the store and return an error, but the reload takes effect.
        """
        try:
            if (target := await self._triton.config(model.name)) is None:
                raise TritonError("FlipFailed", "it is no longer loaded.")
            config = self._config(model, signature_of(target))
            async with self._lock:
                await self._own_config()
                error = await self._reload(config)
                _require_switched(await self._triton.config(self._name), model, error)
        except TritonError as error:
            message = f"Pod {self._replica.name} did not switch back to {model.name}: {error}"
            raise TritonError("FlipFailed", message) from error

    async def _switch(self, model: ModelRef, stored: StoredModel) -> None:
        before, signature = await self._own_config(), stored.own.artifact.signature
        config = self._config(model, signature)
        error, is_read = await self._reload(config), False
        try:
            after, is_read = await self._triton.config(self._name), True
            _require_switched(after, model, error)
            await probe(self._replica, self._name, model, stored)
        except TritonLoraError as failure:
            if before is None:
                # A failed read or a lost connection says nothing against an alias that has passed
                # its trial. Behind an overdue reload, an unload could land after the next one too.
                if is_read and not is_disconnection(failure) and self.state != "overdue":
                    await self._triton.unload(self._name)
            elif not _leads_to(before, model):
                await self._reload(reloadable(before))
            raise

    def _config(self, model: ModelRef, signature: Signature) -> str:
        return alias_config(self._name, model.name, signature, model.revision.id, self._parts)

    async def _own_config(self) -> Json | None:
        config = await self._triton.config(self._name)
        if config and alias_target(config) is None:
            message = f"it has a model {self._name} that the operator did not load."
            raise TritonError("NameTaken", message)
        return config

    async def _reload(self, config: str) -> TritonError | None:
        try:
            await self._triton.load_inline(self._name, config, ALIAS_FILES)
        except TritonError as error:
            self.state = "overdue" if isinstance(error, NoAnswer) else "settled"
            return error
        self.state = "settled"
        return None


def _leads_to(config: Json, model: ModelRef) -> bool:
    return (alias_target(config), alias_revision(config)) == (model.name, model.revision.id)


def _require_switched(config: Json | None, model: ModelRef, error: TritonError | None) -> None:
    """A reload can return an error and still take effect, so only what is read back counts."""
    if not (config and _leads_to(config, model)):
        raise error or TritonError("FlipFailed", "the name leads elsewhere.")
