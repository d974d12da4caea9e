"""The Jobs' steps, run in this process on real MinIO."""

import itertools
import shutil

import pytest

from tests.sources.servers import minio_server
from triton_lora.api.pool import StoreSpec
from triton_lora.api.recipe import EngineSettings, MergeOptions, Recipe
from triton_lora.api.sources import Source, SourceAccess
from triton_lora.builder.jobs import steps
from triton_lora.builder.jobs.context import JobContext
from triton_lora.identity import jobs
from triton_lora.identity.manifests import Artifact
from triton_lora.router.signature import TEXT_SIGNATURE
from triton_lora.store.model_store import ModelStore
from triton_lora.verification.probes import Probes

ENGINE = EngineSettings(backend="tensorrt-llm", precision="fp16", max_sequence_length=64)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with minio_server(tmp_path_factory.mktemp("minio")) as connection:
        store = ModelStore("s3://models/triton", connection)
        store.bucket.create()
        yield store


class Jobs:
    """Each step in a scratch folder of its own, with its sources on one volume."""

    def __init__(self, store, folder):
        self.store, self.volume, self._folder = store, folder / "volume", folder
        self._numbers = itertools.count()

    def context(self):
        scratch = self._folder / f"job-{next(self._numbers)}"
        scratch.mkdir()
        return JobContext(StoreSpec(uri="s3://models/triton"), self.store, scratch, "job", None)

    def snapshot(self, path):
        return steps.snapshot(jobs.SnapshotStep(fetch=_fetch(path)), self.context()).digest

    def inspect(self, base, engine=ENGINE, mode=None, samples=None):
        common = {"base": base, "options": MergeOptions(), "engine": engine, "mode": mode}
        step = jobs.InspectStep(
            fetch=_fetch("adapter"), samples=samples and _fetch(samples), **common
        )
        result = steps.inspect(step, self.context())
        return Recipe(adapter=result.digest, fit=result.fit, **common), result

    def build(self, part):
        steps.build(jobs.BuildStep(recipe=part.recipe, target=part.target), self.context())
        artifact = self.store.require("artifacts", part.key, Artifact)
        assert artifact.signature == TEXT_SIGNATURE
        return artifact, Probes.from_bytes(self.store.read_file(artifact.probes))


def _fetch(path):
    return jobs.Fetch(source=Source(uri=f"pvc://claim/{path}"), access=SourceAccess())


@pytest.fixture
def run(store, llm, tmp_path, monkeypatch):
    run = Jobs(store, tmp_path)
    for folder in llm:
        shutil.copytree(folder, run.volume / folder.name)
    for role in ("source", "samples"):
        monkeypatch.setenv(jobs.volume_variable(role), str(run.volume))
    return run
