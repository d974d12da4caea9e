"""Real engines, built by TensorRT-RTX. It needs no GPU to build one, and cannot run it."""

import contextlib
import sys

import onnx
import pytest

from tests.builder.tiny_models import TINY_MODELS
from triton_lora.api.recipe import EngineSettings, Target
from triton_lora.backends.tensorrt import build as tensorrt
from triton_lora.backends.tensorrt.build import seal, unseal
from triton_lora.builder.onnx.description import read_description
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.definition import Input
from triton_lora.errors import Refusal

HALVES = ("fp16", "bf16")


@pytest.mark.usefixtures("rtx")
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((name, "fp32") for name in TINY_MODELS),
        *(("text-classification", half) for half in HALVES),
        ("causal-lm", "fp16"),
        pytest.param("causal-lm", "bf16", marks=pytest.mark.release),
        *(pytest.param("diffusion-unet-xl", half, marks=pytest.mark.release) for half in HALVES),
    ],
)
def test_an_engine_is_built(builds, name, precision):
    built = builds.build(builds.train(name), backend="tensorrt", precision=precision)
    plan = built.files["model.plan"]

    assert list(built.files.values()) == list(plan.parent.iterdir()) == [plan]
    assert plan.stat().st_size > 10_000
    assert built.toolchain["tensorrt-rtx"]


@pytest.mark.parametrize(
    "name", ["text-classification", "clip-text", "image-classification", "diffusion-unet-xl"]
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_batch_size": 1, "max_sequence_length": 2, "max_image_size": 128},
        {"min_sequence_length": 12, "max_sequence_length": 12, "min_image_size": 160},
    ],
)
def test_probes_lie_within_the_optimisation_profile(builds, name, settings):
    trained, engine = builds.train(name), EngineSettings(**settings)
    config = read_description(builds.export(trained)).config
    probes = builds.build(trained, **settings).probes

    for each in task_definition(trained.task).inputs(config, engine):
        smallest, typical, largest = tensorrt.shape_range(each, engine)
        for shape in (typical, *(probe.inputs[each.name].shape for probe in probes.requests)):
            assert all(a <= b <= c for a, b, c in zip(smallest, shape, largest, strict=True))


@pytest.mark.usefixtures("rtx")
def test_a_build_records_the_memory_of_its_largest_shapes(builds):
    trained = builds.train("causal-lm")
    small, large = (
        builds.build(trained, backend="tensorrt", max_batch_size=rows, max_sequence_length=16)
        for rows in (1, 64)
    )
    vocabulary = large.signature.outputs[0].dims[-1]

    assert large.device_memory.buffers == 64 * 16 * (8 + 8 + 4 * vocabulary)
    assert large.device_memory.activations > small.device_memory.activations > 0
    assert builds.build(trained).device_memory is None


def one_operator(folder, operator):
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["b", 4]) for n in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node(operator, ["x"], ["y"])], "g", [x], [y])
    files = {"model.onnx": folder / "model.onnx"}
    onnx.save(onnx.helper.make_model(graph), files["model.onnx"])
    return files


@pytest.mark.usefixtures("rtx")
@pytest.mark.parametrize(
    ("operator", "profiled", "fragment"),
    [
        ("Homemade", "x", "could not read the ONNX model: .*Homemade.*Plugin not found"),
        ("Relu", "other", "could not build the engine: .*missing dimensions in profile"),
    ],
)
def test_the_first_real_error_is_reported(tmp_path, operator, profiled, fragment):
    files = one_operator(tmp_path, operator)

    with pytest.raises(Refusal, match=fragment):
        tensorrt.compile_engine(
            files, [Input(profiled, "FP32", (4,))], EngineSettings(), tmp_path, b""
        )


def test_a_missing_tensorrt_is_explained(monkeypatch):
    monkeypatch.delenv(tensorrt.RTX_VARIABLE, raising=False)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(Refusal, match="use the onnxruntime backend"):
        tensorrt.import_tensorrt()


SD15 = {
    "in_channels": 4,
    "cross_attention_dim": 768,
    "block_out_channels": [1] * 4,
    "sample_size": 64,
}
BERT = {"vocab_size": 100, "max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("task", "config", "settings", "profile"),
    [
        ("causal-lm", BERT, {}, ((1, 1), (8, 128), (8, 512))),
        (
            "causal-lm",
            BERT,
            {"optBatchSize": 2, "minSequenceLength": 4, "optSequenceLength": 9},
            ((1, 4), (2, 9), (8, 512)),
        ),
        ("diffusion-unet", SD15, {}, ((1, 4, 8, 8), (8, 4, 64, 64), (8, 4, 64, 64))),
        (
            "diffusion-unet",
            SD15,
            {"minImageSize": 256, "maxImageSize": 1024, "maxBatchSize": 2},
            ((1, 4, 32, 32), (2, 4, 64, 64), (2, 4, 128, 128)),
        ),
    ],
)
def test_ranges_become_the_profile_with_defaults_from_the_config(task, config, settings, profile):
    engine = EngineSettings(**settings)
    assert tensorrt.shape_range(task_definition(task).inputs(config, engine)[0], engine) == profile


def test_a_range_that_the_model_cannot_have_is_refused():
    with pytest.raises(Refusal, match=r"must be in that order.*600, 512"):
        task_definition("causal-lm").inputs(BERT, EngineSettings(min_sequence_length=600))


@pytest.mark.usefixtures("rtx")
@pytest.mark.parametrize(
    ("release", "image", "version", "problem"),
    [
        ("25.10", "nvcr.io/nvidia/tritonserver:25.10-py3", None, None),
        ("25.10", "nvcr.io/nvidia/tritonserver:26.01-py3", None, "release 25.10.*is of 26.01"),
        ("25.10", "ours/triton:latest", None, None),
        ("", "nvcr.io/nvidia/tritonserver:26.01-py3", None, None),
        ("25.10", "nvcr.io/nvidia/tritonserver:26.01-py3", "1.7", None),
        ("", "ours/triton:latest", "1.70", r"has TensorRT 1\.7\..*has 1\.70"),
    ],
)
def test_a_builder_of_another_tensorrt_is_named(monkeypatch, release, image, version, problem):
    monkeypatch.setenv("NVIDIA_TENSORRT_VERSION", release)
    with pytest.raises(Refusal, match=problem) if problem else contextlib.nullcontext():
        tensorrt.BUILDER.require_toolchain(Target(image=image, tensorrt=version))


@pytest.mark.usefixtures("rtx")
@pytest.mark.parametrize("stored", [b"garbage", seal(b"garbage", "1.7.1.116"), seal(b"old", "1.0")])
def test_a_bad_timing_cache_is_only_a_miss(builds, stored):
    timings = [stored]
    built = builds.build(builds.train("text-classification"), timings=timings, backend="tensorrt")
    assert built.files["model.plan"].stat().st_size > 10_000
    assert timings[-1] != stored


def test_timings_open_only_whole_and_for_the_version_that_wrote_them():
    timings = bytes(range(256))
    stored = seal(timings, "10.16")
    assert unseal(stored, "10.16") == timings
    assert unseal(stored, "11.4") == unseal(stored[:-1], "10.16") == unseal(b"", "10.16") == b""


def test_bf16_is_refused_for_onnxruntime(builds):
    with pytest.raises(Refusal, match="lacks bf16"):
        builds.export(builds.train("causal-lm"), backend="onnxruntime", precision="bf16")


@pytest.mark.usefixtures("rtx")
@pytest.mark.parametrize(
    ("name", "precision", "modules"),
    [
        ("text-classification", "fp16", None),
        pytest.param("diffusion-unet", "fp16", ["all"], marks=pytest.mark.slow),
        pytest.param("flux", "fp16", None, marks=pytest.mark.slow),
        pytest.param("sd3", "bf16", ["all"], marks=pytest.mark.release),
    ],
)
def test_an_engine_for_factors_is_built(builds, name, precision, modules):
    settings = {"precision": precision, "lora": {"maxRank": 32, "targetModules": modules}}
    packed, engine = builds.runtime(builds.train(name), backend="tensorrt", **settings)

    assert list(engine().files) == ["model.plan"]
    assert engine().toolchain["tensorrt-rtx"]
    # Triton reserves room for factors of the highest rank.
    rows, width, _ = packed.members["factors"].outputs[0].dims
    assert engine().device_memory.buffers > (8 if rows < 0 else 1) * width * 32 * 2
    assert "tensorrt-rtx" not in packed.toolchain
