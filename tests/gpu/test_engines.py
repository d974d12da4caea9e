"""Builds real TensorRT engines, runs them, and compares. `make test-gpu` runs these."""

import numpy as np
import pytest
import torch

from tests.builder.local_builds import LocalBuilds, assert_answers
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


def open_engine(trt, built):
    runtime = trt.Runtime(trt.Logger(trt.Logger.WARNING))
    engine = runtime.deserialize_cuda_engine(built.files["model.plan"].read_bytes())
    context = engine.create_execution_context()

    def infer(inputs, _alive=(runtime, engine)):
        buffers = {name: torch.tensor(np.asarray(each)).cuda() for name, each in inputs.items()}
        for name, buffer in buffers.items():
            assert context.set_input_shape(name, tuple(buffer.shape))
        outputs = [each.name for each in built.signature.outputs]
        for name in outputs:
            buffers[name] = torch.empty(tuple(context.get_tensor_shape(name)), device="cuda")
        for name, buffer in buffers.items():
            context.set_tensor_address(name, buffer.data_ptr())
        assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        torch.cuda.synchronize()
        return {name: buffers[name].cpu().numpy() for name in outputs}

    return infer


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
