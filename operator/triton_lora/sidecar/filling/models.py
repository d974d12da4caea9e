"""Manifests, probes and samples, kept on the pod to verify a load without the store."""

import asyncio
from dataclasses import dataclass

from triton_lora.decide.actions import ModelRef
from triton_lora.identity.layout import PROBES_FILE
from triton_lora.identity.manifests import Record, StoredArtifact
from triton_lora.serving.models import StoredModel, find_artifacts, read_samples
from triton_lora.sidecar.filling.surroundings import Surroundings
from triton_lora.verification.probes import Probe, Probes
from triton_lora.verification.samples import samples_from_bytes

_ARTIFACTS = "artifacts.json"


class _Artifacts(Record):
    own: StoredArtifact
    engine: StoredArtifact


@dataclass
class KeptModel:
    """Stands in for the store while one revision is loaded, verified and switched to."""

    uri: str
    stored: StoredModel
    sample_requests: list[Probe]

    async def check(self) -> None:
        pass

    async def model(self, model: ModelRef) -> StoredModel:
        return self.stored

    read_anew = publish = model

    async def samples(self, key: str) -> list[Probe]:
        return self.sample_requests


def is_kept(pod: Surroundings, model: ModelRef) -> bool:
    return all(pod.notes.has_note(each, model.name) for each in _notes_of(model))


async def kept_model(pod: Surroundings, model: ModelRef) -> KeptModel:
    """Reads it from the pod's volume, or else from the store, and then keeps it there."""

    def read() -> KeptModel:
        notes = {name: pod.notes.read_note(name, model.name) for name in _notes_of(model)}
        data = {name: each for name, each in notes.items() if each}
        if len(data) < len(notes):
            data = _download(pod, model)
            for name, each in data.items():
                pod.notes.write_note(name, each, model.name)
        artifacts = _Artifacts.from_bytes(data.pop(_ARTIFACTS), f"The manifest of {model.name}")
        probes = Probes.from_bytes(data.pop(PROBES_FILE))
        samples = [each for rest in data.values() for each in samples_from_bytes(rest)]
        stored = StoredModel(artifacts.own, artifacts.engine, probes)
        return KeptModel(pod.store_uri, stored, samples)

    return await asyncio.to_thread(read)


def _notes_of(model: ModelRef) -> list[str]:
    # Revisions that differ only in their samples share a model.
    pinned = model.revision.samples
    return [_ARTIFACTS, PROBES_FILE, *([f"samples-{pinned.key[-32:]}"] if pinned else [])]


def _download(pod: Surroundings, model: ModelRef) -> dict[str, bytes]:
    store, pinned = pod.store(), model.revision.samples
    own, engine = find_artifacts(store, model)
    contents = [_Artifacts(own=own, engine=engine).to_bytes(), store.read_file(own.artifact.probes)]
    contents += [read_samples(store, pinned.key)] if pinned else []
    return dict(zip(_notes_of(model), contents, strict=True))
