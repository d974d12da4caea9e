"""Brings a revision's files to where a replica's Triton reads them, and has it load them."""

from triton_lora.backends.interface import ServedModel
from triton_lora.backends.registry import serve_of
from triton_lora.controller.pools.store_session import StoredModel, StoreSession, config_of
from triton_lora.controller.replicas.replica import Replica
from triton_lora.decide.actions import ModelRef
from triton_lora.decide.rollout.load_errors import explain_load_error
from triton_lora.identity.manifests import StoredArtifact
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.names import ROUTER
from triton_lora.router.config import revision_folder, router_folder
from triton_lora.triton.errors import NoAnswer, TritonError, shows


def models_of(model: ModelRef) -> list[str]:
    engine = model.build.engine
    return [model.name, *([ROUTER, engine.model] if engine else [])]


async def load(replica: Replica, store: StoreSession, model: ModelRef) -> bool:
    """Returns False where the revision was loaded already."""
    stored = await (store.read_anew(model) if replica.sidecar else store.publish(model))
    if engine := model.build.engine:
        folder = await _load_engine(replica, store, model, engine.model, stored)
    else:
        folder = _with_files(ModelFolder(config=config_of(model, stored.own)), stored.own)
    # A second load would reload a live model, unverified, if its folder had been touched.
    if await replica.triton.is_loaded(model.name):
        return False
    if replica.sidecar:
        await replica.sidecar.pull(model.name, folder)
    await _load(replica, store, model.name, stored.own)
    return True


async def _load_engine(
    replica: Replica, store: StoreSession, model: ModelRef, engine: str, stored: StoredModel
) -> ModelFolder:
    """Returns the folder of the revision that leads to it."""
    if (sidecar := replica.sidecar) is None:
        raise TritonError("SidecarNeeded", "Set the TritonPool's spec.sidecar again.")
    artifact, recipe = stored.engine.artifact, model.revision.recipe
    assert artifact.llm, "the build was named after an engine's artifact"

    async def pull_and_load() -> None:
        given = (artifact.signature, model.revision.serving, artifact.llm)
        served = ServedModel(engine, *given, await sidecar.repository())
        folder = serve_of(recipe.engine.backend).model_folder(served)
        await sidecar.pull(engine, _with_files(folder, stored.engine))
        await _load(replica, store, engine, stored.engine)

    await replica.engines.load_once(engine, pull_and_load)
    # Triton loads it along with the first revision.
    await sidecar.pull(ROUTER, router_folder())
    folder = revision_folder(model.name, engine, artifact.llm, model.build.task_id)
    return _with_files(folder, stored.own) if recipe.mode else folder


def _with_files(folder: ModelFolder, stored: StoredArtifact) -> ModelFolder:
    return folder.replace(artifact=stored.key, upload=stored.artifact.upload)


async def _load(replica: Replica, store: StoreSession, name: str, stored: StoredArtifact) -> None:
    try:
        async with replica.load_slots:
            await replica.triton.load(name)
    except TritonError as error:
        sidecar = replica.sidecar
        if sidecar is None and shows(error, "repository") and not isinstance(error, NoAnswer):
            # Raises if the store is down for us too, which then costs no attempt.
            await store.check()
        repository = await sidecar.repository() if sidecar else store.uri
        raise explain_load_error(error, name, replica.pod.pod, stored, repository) from error
