"""Where a step fails because stored files are damaged, mends the store so that the next succeeds.

A damaged copy in a model's folder is written again from its artifact. A damaged artifact loses its
manifest, so it is built again, and comes back under a new model name.
"""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from triton_lora.artifacts import layout
from triton_lora.artifacts.manifests import Publication
from triton_lora.clients import store_repair
from triton_lora.clients.model_store import ModelStore
from triton_lora.clients.store import StoreError
from triton_lora.clients.triton import NoAnswer
from triton_lora.controller.store_session import Found, StaleModel, StoreSession, config_of
from triton_lora.decide.actions import ModelRef
from triton_lora.errors import Outage, Refusal, TritonLoraError

_SIGNS_OF_DAMAGE = ("StoreCorrupt", "LoadFailed", "WrongAnswers", "FlipFailed")
_RESTORATIONS_KEPT = 1000


@asynccontextmanager
async def repairing(
    store: StoreSession, model: ModelRef, has_sidecar: bool, tell: Callable[[str], None]
) -> AsyncIterator[None]:
    """`tell` gets what was repaired."""
    began = time.monotonic()
    try:
        yield
    except TritonLoraError as error:
        if not _suggests_damage(error, has_sidecar):
            raise
        async with store.folder_lock(model.name):
            # The step of another replica may have failed first, and left nothing to find.
            if store.restored_at.get(model.name, 0) < began:
                try:
                    is_restored = await _repair(store, model, has_sidecar, error, tell)
                except StoreError:
                    # An outage is waited out. A store that is full or read-only is not.
                    await store.check()
                    is_restored = False
                if not is_restored:
                    raise
                store.restored_at[model.name] = time.monotonic()
                if len(store.restored_at) > _RESTORATIONS_KEPT:
                    del store.restored_at[next(iter(store.restored_at))]
        message = f"Files of {model.name} in the store were damaged, and have been written again."
        raise Outage("StoreCorrupt", message) from error


def _suggests_damage(error: TritonLoraError, has_sidecar: bool) -> bool:
    if has_sidecar:
        # It checks every digest itself.
        return error.reason == "StoreCorrupt"
    # A crash must be counted at once, before the restart ends this step.
    return error.reason in _SIGNS_OF_DAMAGE and not isinstance(error.__cause__, NoAnswer)


async def _repair(
    store: StoreSession,
    model: ModelRef,
    has_sidecar: bool,
    error: TritonLoraError,
    tell: Callable[[str], None],
) -> bool:
    """True where the folder was restored. Raises StaleModel where an artifact was given up."""
    own, engine = await store.artifacts(model)

    async def require_intact(found: Found, names: list[str] | None = None) -> None:
        if damage := await store.work_on(partial(_give_up_if_damaged, found, names)):
            tell(f"{damage} was missing or not as it was written, so the model is built again.")
            raise StaleModel

    if has_sidecar or not await store.ask(
        lambda files: files.read(layout.publication_key(model.name), Publication)
    ):
        for found in {each.key: each for each in (own, engine)}.values():
            await require_intact(found)
        return False
    # A step that is tried again and again must not read gigabytes each time.
    thorough = isinstance(error, Refusal) or "load failed for model" in error.message
    names = await store.work_on(
        lambda files: store_repair.damaged_copies(files, model.name, own.artifact, thorough)
    )
    await require_intact(own, names)
    sources, config = {name: own.artifact.files[name] for name in names}, config_of(model, own)
    await store.work_on(lambda files: store_repair.restore(files, model.name, sources))
    # Only one that Triton cannot read: an earlier release may have worded a sound one otherwise.
    has_new_config = "failed to poll" in error.message and await store.ask(
        lambda files: store_repair.restore_config(files, model.name, config)
    )
    if not (names or has_new_config):
        return False
    tell(f"The folder of {model.name} in the store was damaged, and was restored.")
    return True


def _give_up_if_damaged(found: Found, names: list[str] | None, store: ModelStore) -> str | None:
    """Looks at the probes and at these files, or all. Returns the address of a damaged one."""
    artifact = found.artifact
    files = [file for name, file in artifact.files.items() if names is None or name in names]
    if not (damaged := store_repair.damaged_files(store, [artifact.probes, *files])):
        return None
    if source := next((each.key for each in damaged if layout.is_source(each.key)), None):
        manifests = (store.uri(layout.manifest_of(source)), found.uri)
        raise Refusal(
            "StoreCorrupt",
            f"{store.uri(source)} is missing or not as it was written: delete "
            f"{' and '.join(manifests)}, then retry the BaseModel.",
        )
    place = store.uri(damaged[0].key)
    if not store_repair.give_up(store, found.key, artifact, damaged):
        raise Refusal(
            "StoreCorrupt",
            f"{place} is not as it was written, though it was built again before: check the "
            f"store, then delete {found.uri} and retry.",
        )
    return place
