"""Real engines, built by TensorRT-RTX. It needs no GPU to build one, and cannot run it."""

import sys
from importlib.util import find_spec

import onnx
import pytest

from tests.builder.tiny_models import TINY_MODELS
from triton_lora.api.recipe import EngineSettings
from triton_lora.builder.backends import tensorrt
from triton_lora.builder.description import read_description
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.definition import Input
from triton_lora.errors import Refusal


@pytest.fixture
def rtx(monkeypatch):
    if find_spec("tensorrt_rtx_bindings") is None:
        pytest.skip("the TensorRT-RTX wheels are not installed")
    monkeypatch.setenv(tensorrt.RTX_VARIABLE, "1")


@pytest.mark.usefixtures("rtx")
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((name, "fp32") for name in TINY_MODELS),
        ("text-classification", "fp16"),
        ("causal-lm", "fp16"),
        ("diffusion-unet-xl", "fp16"),
    ],
)
def test_an_engine_is_built(workshop, name, precision):
    built = workshop.build(workshop.train(name), backend="tensorrt", precision=precision)
    plan = built.files["model.plan"]

    assert list(built.files.values()) == list(plan.parent.iterdir()) == [plan]
    assert plan.stat().st_size > 10_000
    assert built.toolchain["tensorrt-rtx"]


@pytest.mark.parametrize("name", TINY_MODELS)
@pytest.mark.parametrize(
    "settings", [{}, {"max_batch_size": 1, "max_sequence_length": 2, "max_image_size": 128}]
)
def test_probes_lie_within_the_optimisation_profile(workshop, name, settings):
    trained, engine = workshop.train(name), EngineSettings(**settings)
    config = read_description(workshop.export(trained)).config
    probes = workshop.build(trained, **settings).probes

    for each in task_definition(trained.task).inputs(config, engine):
        smallest, typical, largest = tensorrt.shape_range(each, engine.max_batch_size)
        for shape in (typical, *(probe.inputs[each.name].shape for probe in probes.requests)):
            assert all(a <= b <= c for a, b, c in zip(smallest, shape, largest, strict=True))


@pytest.mark.usefixtures("rtx")
@pytest.mark.parametrize(
    ("operator", "profiled", "fragment"),
    [
        ("Homemade", "x", "could not read the ONNX model: .*(Homemade|Plugin not found)"),
        ("Relu", "other", "could not build the engine: .*missing dimensions in profile"),
    ],
)
def test_the_first_real_error_is_reported(tmp_path, operator, profiled, fragment):
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["b", 4]) for n in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node(operator, ["x"], ["y"])], "g", [x], [y])
    files = {"model.onnx": tmp_path / "model.onnx"}
    onnx.save(onnx.helper.make_model(graph), files["model.onnx"])

    with pytest.raises(Refusal, match=fragment):
        tensorrt.package(files, [Input(profiled, "FP32", (4,))], EngineSettings(), tmp_path)


def test_a_missing_tensorrt_is_explained(monkeypatch):
    monkeypatch.delenv(tensorrt.RTX_VARIABLE, raising=False)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(Refusal, match="use the onnxruntime backend"):
        tensorrt.import_tensorrt()
