"""Every task, from an adapter's files to answers, at shapes that the export never saw."""

import pytest

from tests.builder.local_builds import assert_answers
from tests.builder.tiny_models import TINY_MODELS
from triton_lora.api.recipe import Task
from triton_lora.verification.probes import judge


def test_every_task_has_a_tiny_model():
    assert {model.task for model in TINY_MODELS.values()} == set(Task.__args__)


@pytest.mark.parametrize("name", TINY_MODELS)
def test_the_merged_model_answers_as_the_unmerged_one(builds, name):
    trained = builds.train(name)
    built = builds.build(trained)
    infer = builds.serve(built)

    assert_answers(infer, trained.sample)
    answers = [infer(probe.inputs) for probe in built.probes.requests]
    assert judge(built.probes, answers).conclusive
    for specs, tensors in (
        (built.signature.inputs, trained.sample.inputs),
        (built.signature.outputs, trained.sample.outputs),
    ):
        assert [spec.name for spec in specs] == list(tensors)
        for spec, tensor in zip(specs, tensors.values(), strict=True):
            assert spec.datatype == {"int64": "INT64", "float32": "FP32"}[tensor.dtype.name]
            assert all(d in (-1, n) for d, n in zip(spec.dims, tensor.shape[1:], strict=True))
            assert spec.dims[-1] != -1 or spec.name not in ("logits", "last_hidden_state")


@pytest.mark.parametrize(
    "name",
    [
        "text-classification",
        "causal-lm",
        pytest.param("diffusion-unet-xl", marks=pytest.mark.release),
    ],
)
def test_half_precision_keeps_fp32_outputs_and_passes_its_probes(builds, name):
    trained = builds.train(name)
    built = builds.build(trained, precision="fp16")
    infer = builds.serve(built)

    assert_answers(infer, trained.sample, tolerance=1e-2)
    answers = [infer(probe.inputs) for probe in built.probes.requests]
    assert judge(built.probes, answers).conclusive
    full = builds.build(trained).files["base.data"].stat().st_size
    assert built.files["base.data"].stat().st_size == pytest.approx(full / 2, rel=0.05)
