"""The Jobs' steps for the backends that start from an ONNX export, on real MinIO."""

import shutil
import subprocess
import sys

import pytest

from triton_lora.api.recipe import ANY_TARGET, EngineSettings, Target
from triton_lora.backends.tensorrt import build as tensorrt
from triton_lora.builder.jobs import steps
from triton_lora.identity import jobs
from triton_lora.identity.keys import artifact_key, export_key, timing_cache_key
from triton_lora.identity.manifests import Artifact, Bundle


def exported_recipe(run, builds, backend):
    trained = builds.train("image-classification")
    shutil.rmtree(run.volume)
    shutil.copytree(trained.base, run.volume / "base")
    shutil.copytree(trained.adapter, run.volume / "adapter")
    recipe, _ = run.inspect(run.snapshot("base"), EngineSettings(backend=backend))
    steps.export(jobs.ExportStep(recipe=recipe), run.context())
    return recipe


def build(run, recipe, target):
    steps.build(jobs.BuildStep(recipe=recipe, target=target), run.context())
    return run.store.require("artifacts", artifact_key(recipe, target), Artifact)


def test_an_artifact_refers_to_the_exports_unchanged_weights(run, builds):
    recipe = exported_recipe(run, builds, "onnxruntime")

    artifact = build(run, recipe, ANY_TARGET)

    export = run.store.require("exports", export_key(recipe), Bundle)
    assert set(artifact.files) == {"model.onnx", "adapter.data", "base.data"}
    assert artifact.files["base.data"] == export.files["base.data"]


@pytest.mark.usefixtures("rtx")
def test_an_engine_starts_from_the_timings_of_the_one_before(run, builds, monkeypatch):
    recipe, target = exported_recipe(run, builds, "tensorrt"), Target(image="triton")
    given, compile_engine = [], tensorrt.compile_engine

    def recording(*arguments):
        given.append(arguments[-1])
        return compile_engine(*arguments)

    monkeypatch.setattr(tensorrt, "compile_engine", recording)

    assert set(build(run, recipe, target).files) == {"model.plan"}
    stored = run.store.read_timings(timing_cache_key(recipe, target))
    build(run, recipe.replace(options=recipe.options.replace(scale=0.5)), target)

    assert stored
    assert given == [b"", stored]


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_the_inspect_job_loads_no_machine_learning_library(backend):
    code = f"import sys, triton_lora.builder.jobs.run, triton_lora.backends.{backend}.build"
    command = [sys.executable, "-c", f"{code}; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, text=True).split())

    assert loaded & {"onnx", "onnxruntime", "tensorrt", "torch"} == set()
