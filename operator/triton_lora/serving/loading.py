"""Brings a revision's files to where a replica's Triton reads them, and has it load them."""

from functools import partial
from typing import get_args

from triton_lora.backends.interface import ServedModel
from triton_lora.backends.registry import serve_of
from triton_lora.decide.actions import ModelRef
from triton_lora.decide.rollout.load_errors import explain_load_error
from triton_lora.identity.manifests import StoredArtifact
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.names import ROUTER, Member, member_model
from triton_lora.router.config import revision_folder, router_folder
from triton_lora.serving.models import Models, StoredModel, folders_of
from triton_lora.serving.server import Server
from triton_lora.triton.errors import NoAnswer, TritonError, shows


def models_of(model: ModelRef) -> list[str]:
    """Returns the revision's model, and all that it may call."""
    if (engine := model.build.engine) is None:
        return [model.name]
    members = [member_model(each, model.name) for each in get_args(Member)]
    return [model.name, engine.model, *([ROUTER] if model.generates_text else members)]


async def load(replica: Server, store: Models, model: ModelRef) -> bool:
    """Returns False where the revision was loaded already."""
    stored = await (store.read_anew(model) if replica.sidecar else store.publish(model))
    if model.generates_text:
        folders = await _text_folders(replica, model, stored)
    else:
        found = folders_of(model, stored.own, stored.engine)
        folders = {name: _with_files(folder, of) for name, (of, folder) in found.items()}

    async def pull(name: str) -> None:
        if replica.sidecar:
            await replica.sidecar.pull(name, folders[name])

    async def load_engine(name: str) -> None:
        await pull(name)
        await _load(replica, store, name, stored.engine)

    if engine := model.build.engine and model.build.engine.model:
        await replica.engines.load_once(engine, partial(load_engine, engine))
    # A second load would reload a live model, unverified, if its folder had been touched.
    if await replica.triton.is_loaded(model.name):
        return False
    # Triton loads the steps of an ensemble along with it.
    for name in folders:
        if name != engine:
            await pull(name)
    await _load(replica, store, model.name, stored.own)
    return True


async def _text_folders(
    replica: Server, model: ModelRef, stored: StoredModel
) -> dict[str, ModelFolder]:
    """Returns the folders of a language model: its engine, the router and its revision."""
    if (sidecar := replica.sidecar) is None:
        raise TritonError("SidecarNeeded", "Set the TritonPool's spec.sidecar again.")
    artifact, recipe = stored.engine.artifact, model.revision.recipe
    assert model.build.engine, "every language model has one"
    assert artifact.llm, "the build was named after an engine's artifact"
    engine, given = model.build.engine.model, (artifact.signature, model.revision.serving)
    served = ServedModel(engine, *given, artifact.llm, await sidecar.repository())
    own = revision_folder(model.name, engine, artifact.llm, model.build.task_id)
    return {
        engine: _with_files(serve_of(recipe.engine.backend).model_folder(served), stored.engine),
        ROUTER: router_folder(),
        model.name: _with_files(own, stored.own) if recipe.mode else own,
    }


def _with_files(folder: ModelFolder, stored: StoredArtifact) -> ModelFolder:
    return folder.replace(artifact=stored.key, upload=stored.artifact.upload)


async def _load(replica: Server, store: Models, name: str, stored: StoredArtifact) -> None:
    try:
        async with replica.load_slots:
            await replica.triton.load(name)
    except TritonError as error:
        sidecar = replica.sidecar
        if sidecar is None and shows(error, "repository") and not isinstance(error, NoAnswer):
            # Raises if the store is down for us too, which then costs no attempt.
            await store.check()
        repository = await sidecar.repository() if sidecar else store.uri
        raise explain_load_error(error, name, replica.name, stored, repository) from error
