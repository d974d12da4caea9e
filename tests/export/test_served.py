"""Real Triton on what `export` and `build` write, with no operator."""

import json
import shutil
import tarfile

import numpy as np
import pytest

from tests.builder.tiny_models import TINY_MODELS
from tests.export.commands import contents, exported, run
from tests.llm.engine_checks import Trained, check_merged, check_runtime
from tests.llm.server import triton_server
from tests.llm.tiny import PROMPTS, TOKENS
from triton_lora.identity.names import ROUTER

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("check", "family", "precision"),
    [
        (check_runtime, "llama", "bf16"),
        (check_merged, "llama", "fp16"),
        pytest.param(check_runtime, "qwen2", "fp16", marks=SLOW),
        pytest.param(check_merged, "qwen3", "bf16", marks=SLOW),
    ],
)
def test_the_checks_for_a_gpu_hold_on_the_stand_ins(tmp_path, check, family, precision):
    check(Trained.write(tmp_path, family), tmp_path / "models", precision, tritonserver=None)


def test_a_sagemaker_archive_serves_each_adapter_through_its_one_model(trained, tmp_path):
    out, mount = tmp_path / "out", tmp_path / "opt-ml-model"
    options = ("--sagemaker", "--mode=Runtime", "--precision=fp16", f"--mount-path={mount}")
    exported(trained.base, trained.adapters, out, *options)
    with tarfile.open(out / "model.tar.gz") as archive:
        archive.extractall(mount, filter="data")
    environment = json.loads((out / "environment.json").read_text())
    model, before = environment["SAGEMAKER_TRITON_DEFAULT_MODEL_NAME"], contents(mount)
    shutil.rmtree(out)
    # What NVIDIA's entry point makes of the variables, but for SageMaker's own front end.
    flags = [
        "--allow-http=false",
        "--model-control-mode=explicit",
        f"--model-repository={mount}/",
        "--model-namespacing=true",
        "--backend-config=python,shm-default-byte-size=16777216",
        *environment["SAGEMAKER_TRITON_ADDITIONAL_ARGS"].split(),
        f"--load-model={model}",
    ]

    with triton_server(None, flags) as server:
        assert server.client.is_server_ready()
        for name in trained.adapters:
            trained.assert_serves(server, name, model, adapter=name)
        with pytest.raises(RuntimeError, match="Unknown field: stop"):
            server.generate(model, PROMPTS[0], TOKENS, adapter=name, stop="fox")

    assert environment["SAGEMAKER_TRITON_INFERENCE_TYPE"] == "generate"
    assert "--http-thread-count=32" in flags
    assert contents(mount) == before


@SLOW
def test_an_engine_is_taken_as_it_is_and_an_export_can_move(tmp_path, monkeypatch):
    trained = Trained.write(tmp_path, num_key_value_heads=2)
    first, second, _ = trained.adapters
    options = ("--mode=Runtime", "--precision=bf16", "--tensor-parallelism=2")
    exported(trained.base, {first: trained.adapters[first]}, tmp_path / "a", *options)
    # Without the stand-in toolchain, any attempt to build fails.
    monkeypatch.delenv("TRITON_LORA_LLM_STAND_IN")
    adapters, mount = {second: trained.adapters[second]}, tmp_path / "mounted"

    export = exported(tmp_path / "a", adapters, tmp_path / "b", "--mode=Runtime", mount_path=mount)

    shutil.rmtree(tmp_path / "a")
    (tmp_path / "b").rename(mount)
    assert export.environment == {"TRTLLM_ORCHESTRATOR": "1"}
    with triton_server(None, export.flags) as server:
        trained.assert_serves(server, second)


@SLOW
def test_build_adds_and_replaces_language_models_and_leaves_no_engine_behind(trained, tmp_path):
    first, second, third = trained.adapters

    def build(name, adapter, *options):
        given = {"base": trained.base, "adapter": trained.adapters[adapter], "out": tmp_path}
        return run("build", *options, name=name, **given)

    assert build("one", first).exit_code == 0
    assert build("two", second, "--llmapi").exit_code == 0
    assert build("one", third).exception.reason == "ModelExists"
    assert build("one", third, "--force").exit_code == 0

    assert len(list(tmp_path.iterdir())) == 2 * 3 + 1
    with triton_server(tmp_path, ["--disable-auto-complete-config"]) as server:
        trained.assert_serves(server, third, "one")
        trained.assert_serves(server, second, "two")
        request = {"text_input": np.array([[PROMPTS[0]]], object), "stream": [[True]]}
        request |= {"max_tokens": np.int32([[TOKENS]]), "adapter": np.array([["two"]], object)}
        pieces = [each["text_output"].item().decode() for each in server.stream(ROUTER, request)]
        assert "".join(pieces) == trained.references[second].answer(PROMPTS[0]).text
        assert len(pieces) > 1


@SLOW
def test_another_backend_has_a_model_for_each_adapter(tmp_path, monkeypatch):
    model, base = TINY_MODELS["image-classification"], tmp_path / "base"
    adapters = {name: tmp_path / name for name in ("cats", "dogs")}
    model.write_base(base)
    samples = {
        name: model.write_adapter(base, folder, seed)
        for seed, (name, folder) in enumerate(adapters.items())
    }
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        export = exported(base, adapters, tmp_path / "models", backend="onnxruntime")

    with triton_server(None, export.flags) as server:
        for name, sample in samples.items():
            (answer,) = server.stream(name, sample.inputs)
            np.testing.assert_allclose(answer["logits"], sample.outputs["logits"], atol=1e-4)
