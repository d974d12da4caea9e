"""Builds real TensorRT engines, runs them, and compares. `make test-gpu` runs these."""

import pytest
import torch

from tests.builder.local_builds import LocalBuilds, assert_answers
from tests.builder.tiny_models import Sample
from tests.gpu.engines import open_engine
from triton_lora.backends.tensorrt.build import RTX_VARIABLE
from triton_lora.errors import Refusal
from triton_lora.verification.probes import judge

pytestmark = pytest.mark.gpu
# TensorRT multiplies fp32 in TF32.
TOLERANCE = {"fp32": 1e-2, "fp16": 2e-2, "bf16": 1e-1}


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return LocalBuilds(tmp_path_factory.mktemp("gpu"))


@pytest.fixture
def trt(monkeypatch):
    monkeypatch.delenv(RTX_VARIABLE, raising=False)
    if not torch.cuda.is_available():
        pytest.skip(f"torch {torch.__version__} finds no NVIDIA GPU")
    return pytest.importorskip("tensorrt", reason="TensorRT is missing: pip install tensorrt")


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize(
    "name", ["text-classification", "causal-lm", "diffusion-unet", "diffusion-unet-xl"]
)
def test_an_engine_answers_as_peft_does_and_a_wrong_one_is_rejected(trt, builds, name, precision):
    trained, settings = builds.train(name), {"backend": "tensorrt", "precision": precision}
    settings["timings"] = [b""]
    built = builds.build(trained, **settings)
    infer, requests = open_engine(trt, built), built.probes.requests

    assert_answers(infer, trained.sample, TOLERANCE[precision])
    assert judge(built.probes, [infer(each.inputs) for each in requests]).conclusive

    halved = builds.build(trained, scale=0.5, **settings)
    infer = open_engine(trt, halved)
    with pytest.raises(Refusal, match="wrong answers"):
        judge(built.probes, [infer(each.inputs) for each in requests])


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("name", ["text-classification", "diffusion-unet", "flux"])
def test_both_modes_give_the_same_answers(trt, builds, name, precision):
    trained, settings = builds.train(name), {"backend": "tensorrt", "precision": precision}
    packed, engine = builds.runtime(trained, lora={"targetModules": ["all"]}, **settings)
    infer = builds.serve_runtime(packed, engine(), open_engine(trt, engine()))
    merged = open_engine(trt, builds.build(trained, **settings))(trained.sample.inputs)

    assert_answers(infer, trained.sample, TOLERANCE[precision])
    assert_answers(infer, Sample(trained.sample.inputs, merged), 2 * TOLERANCE[precision])
    assert judge(packed.probes, [infer(each.inputs) for each in packed.probes.requests]).conclusive
