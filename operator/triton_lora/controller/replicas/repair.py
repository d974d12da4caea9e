"""Repairs the store when an action fails on damaged files, so that the next try succeeds.

A damaged copy in a model's folder is written again from its artifact. A damaged artifact loses its
manifest, so it is built again, and comes back under a new model name.
"""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from triton_lora.controller.pools.store_session import StaleModel, StoreSession, config_of
from triton_lora.decide.actions import ModelRef
from triton_lora.decide.build.repair import Repair, repair_for, require_rebuildable
from triton_lora.errors import Outage, StoreError, TritonLoraError
from triton_lora.identity import layout
from triton_lora.identity.manifests import Publication, StoredArtifact
from triton_lora.store import repair
from triton_lora.store.model_store import ModelStore

_RESTORATIONS_KEPT = 1000


@asynccontextmanager
async def repairing(
    store: StoreSession, model: ModelRef, has_sidecar: bool, tell: Callable[[str], None]
) -> AsyncIterator[None]:
    """Wraps an action. `tell` is called with a description of each repair."""
    began = time.monotonic()
    try:
        yield
    except TritonLoraError as error:
        if (wanted := repair_for(error, has_sidecar)) is None:
            raise
        async with store.folder_lock(model.name):
            # Another replica's action may have repaired it since this one began.
            if store.restored_at.get(model.name, 0) < began:
                try:
                    is_restored = await _repair(store, model, wanted, tell)
                except StoreError:
                    # An outage is waited out. On a full or read-only store, the first error stands.
                    await store.check()
                    is_restored = False
                if not is_restored:
                    raise
                store.restored_at[model.name] = time.monotonic()
                if len(store.restored_at) > _RESTORATIONS_KEPT:
                    del store.restored_at[next(iter(store.restored_at))]
        message = f"Files of {model.name} in the store were damaged, and have been written again."
        raise Outage("StoreCorrupt", message) from error


async def _repair(
    store: StoreSession, model: ModelRef, wanted: Repair, tell: Callable[[str], None]
) -> bool:
    """Returns whether the folder was restored. Raises StaleModel if a rebuild is needed."""
    own, engine = await store.artifacts(model)

    async def require_intact(found: StoredArtifact, names: list[str] | None = None) -> None:
        if damage := await store.work_on(partial(_give_up_if_damaged, found, names)):
            tell(f"{damage} was missing or not as it was written, so the model is built again.")
            raise StaleModel

    if not wanted.has_folder or not await store.ask(
        lambda files: files.read(layout.publication_key(model.name), Publication)
    ):
        for found in {each.key: each for each in (own, engine)}.values():
            await require_intact(found)
        return False
    names = await store.work_on(
        lambda files: repair.damaged_copies(files, model.name, own.artifact, wanted.by_digest)
    )
    await require_intact(own, names)
    sources, config = {name: own.artifact.files[name] for name in names}, config_of(model, own)
    await store.work_on(lambda files: repair.restore(files, model.name, sources))
    has_new_config = wanted.config and await store.ask(
        lambda files: repair.restore_config(files, model.name, config)
    )
    if not (names or has_new_config):
        return False
    tell(f"The folder of {model.name} in the store was damaged, and was restored.")
    return True


def _give_up_if_damaged(
    found: StoredArtifact, names: list[str] | None, store: ModelStore
) -> str | None:
    """Checks the probes and these files, or all. Returns the address of a damaged one."""
    artifact = found.artifact
    files = [file for name, file in artifact.files.items() if names is None or name in names]
    if not (damaged := repair.damaged_files(store, [artifact.probes, *files])):
        return None
    require_rebuildable(found, damaged, repair.count_uploads(store, found.key), store.uri)
    repair.give_up(store, artifact, damaged)
    return store.uri(damaged[0].key)
