"""What the store has of a revision, and the model folders that are made from it."""

from dataclasses import dataclass
from typing import Protocol

from triton_lora.backends.factors import ensemble_folder, member_folders
from triton_lora.backends.interface import ServedModel
from triton_lora.backends.registry import serve_of
from triton_lora.decide.actions import ModelRef
from triton_lora.identity.layout import manifest_key
from triton_lora.identity.manifests import Artifact, Bundle, StoredArtifact
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.parts import engine_part, own_part
from triton_lora.store.model_store import ModelStore
from triton_lora.triton.config import as_managed
from triton_lora.verification.probes import Probe, Probes
from triton_lora.verification.samples import SAMPLES_FILE


class StaleModel(Exception):
    """The upload that a model was named after has left the store."""


@dataclass(frozen=True)
class StoredModel:
    """What it takes to load a model and to verify it."""

    own: StoredArtifact
    engine: StoredArtifact
    """The same artifact, except for a runtime adapter."""
    probes: Probes


ModelFolders = dict[str, tuple[StoredArtifact, ModelFolder]]
"""By the names of their models, each with the artifact that it is made from."""


def folders_of(model: ModelRef, own: StoredArtifact, engine: StoredArtifact) -> ModelFolders:
    """Returns the folders of a revision on an ONNX backend. Its own is the last."""
    artifact, shared = own.artifact, model.build.engine
    computing = shared.model if shared else model.name
    served = ServedModel(computing, engine.artifact.signature, model.revision.serving)
    backend = serve_of(model.revision.recipe.engine.backend)
    folders = {computing: (engine, backend.model_folder(served))}
    if members := artifact.members:
        ensemble = ensemble_folder(model.name, model.name, computing, artifact.signature, members)
        for name, folder in (member_folders(model.name, members) | {model.name: ensemble}).items():
            folders[name] = own, folder
        return {
            name: (of, e.replace(config=as_managed(e.config))) for name, (of, e) in folders.items()
        }
    return folders


class Models(Protocol):
    """Where a load gets its artifacts, probes and samples."""

    uri: str

    async def check(self) -> None:
        """Raises if the store is down."""

    async def read_anew(self, model: ModelRef) -> StoredModel: ...
    async def publish(self, model: ModelRef) -> StoredModel: ...
    async def model(self, model: ModelRef) -> StoredModel: ...
    async def samples(self, key: str) -> list[Probe]: ...


def find_artifacts(store: ModelStore, model: ModelRef) -> tuple[StoredArtifact, StoredArtifact]:
    """Reads the model's own artifact and its engine's."""

    def find(key: str, upload: str | None) -> StoredArtifact:
        artifact = store.find("artifacts", key, Artifact)
        if artifact is None or artifact.upload != upload:
            raise StaleModel
        return StoredArtifact(key, artifact, store.uri(manifest_key("artifacts", key)))

    recipe, build = model.revision.recipe, model.build
    own = engine = find(own_part(recipe, build.target).key, build.upload)
    if recipe.mode and build.engine:
        engine = find(engine_part(recipe, build.target).key, build.engine.upload)
    return own, engine


def read_samples(store: ModelStore, key: str) -> bytes:
    return store.read_file(store.require("samples", key, Bundle).files[SAMPLES_FILE])
