"""Repairs the store when an action fails on damaged files, so that the next try succeeds.

A damaged copy in a model's folder is written again from its artifact. A damaged artifact loses its
manifest, so it is built again, and comes back under a new model name.
"""

import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial

from triton_lora.controller.pools.store_session import StoreSession
from triton_lora.decide.actions import ModelRef
from triton_lora.decide.build.repair import Repair, repair_for, require_rebuildable
from triton_lora.errors import Outage, StoreError, TritonLoraError
from triton_lora.identity import layout
from triton_lora.identity.manifests import Publication, StoredArtifact, StoredFile
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.serving.models import StaleModel, folders_of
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

    async def require_intact(found: StoredArtifact, files: Iterable[StoredFile]) -> None:
        if damage := await store.work_on(partial(_give_up_if_damaged, found, files)):
            tell(f"{damage} was missing or not as it was written, so the model is built again.")
            raise StaleModel

    async def restore(name: str, found: StoredArtifact, folder: ModelFolder) -> bool:
        artifact = found.artifact.only(folder.member)
        names = await store.work_on(
            lambda files: repair.damaged_copies(files, name, artifact, wanted.by_digest)
        )
        sources = {each: artifact.files[each] for each in names}
        await require_intact(found, sources.values())
        await store.work_on(lambda files: repair.restore(files, name, sources))
        has_new_config = wanted.config and await store.ask(
            lambda files: repair.restore_config(files, name, folder.config)
        )
        if names or has_new_config:
            tell(f"The folder of {name} in the store was damaged, and was restored.")
        return bool(names or has_new_config)

    if not wanted.has_folder or not await store.ask(
        lambda files: files.read(layout.publication_key(model.name), Publication)
    ):
        for found in {each.key: each for each in (own, engine)}.values():
            await require_intact(found, found.artifact.files.values())
        return False
    restored = [await restore(name, *each) for name, each in folders_of(model, own, engine).items()]
    return any(restored)


def _give_up_if_damaged(
    found: StoredArtifact, files: Iterable[StoredFile], store: ModelStore
) -> str | None:
    """Checks the probes and these files. Returns the address of a damaged one."""
    artifact = found.artifact
    if not (damaged := repair.damaged_files(store, [artifact.probes, *files])):
        return None
    require_rebuildable(found, damaged, repair.count_uploads(store, found.key), store.uri)
    repair.give_up(store, artifact, damaged)
    return store.uri(damaged[0].key)
