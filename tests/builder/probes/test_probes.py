"""The probes of real builds, put to right and wrong models."""

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch

from tests.builder.tiny_models import TINY_MODELS
from triton_lora.errors import Refusal
from triton_lora.verification.probes import Probes, judge

NAMES = ["text-classification", "feature-extraction", "causal-lm", "diffusion-unet"]


def answers_of(infer, probes):
    return [infer(probe.inputs) for probe in probes.requests]


def scale_tensors(trained, factor, fragment):
    path = trained.adapter / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(
        {name: tensor * factor if fragment in name else tensor for name, tensor in tensors.items()},
        path,
    )


@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "fp32") for name in NAMES), ("text-classification", "fp16"), ("causal-lm", "fp16")],
)
@pytest.mark.parametrize("scale", [1e-2, 0.5, 2], ids=["missing", "half", "double"])
def test_a_wrong_strength_is_rejected(builds, name, precision, scale):
    trained = builds.train(name)
    probes = builds.build(trained, precision=precision).probes
    wrong = builds.serve(builds.build(trained, scale=scale, precision=precision))

    with pytest.raises(Refusal, match="wrong answers"):
        judge(probes, answers_of(wrong, probes))


@pytest.mark.parametrize(
    ("spoil", "fragment"),
    [(lambda logits: logits * np.nan, "NaN"), (lambda logits: logits[:, :1], "shape")],
)
def test_a_malformed_answer_is_rejected(builds, spoil, fragment):
    probes = builds.build(builds.train("text-classification")).probes
    answers = [dict(probe.expected) for probe in probes.requests]
    answers[-1]["logits"] = spoil(answers[-1]["logits"])

    with pytest.raises(Refusal, match=fragment):
        judge(probes, answers)


def in_torch(trained, dtype, scale=1.0):
    """torch rounds every intermediate result, which onnxruntime's CPU provider does not."""
    tiny = TINY_MODELS[trained.task]
    model = peft.PeftModel.from_pretrained(tiny.load(trained.base), trained.adapter)
    with peft.helpers.rescale_adapter_scale(model, scale):
        model = model.merge_and_unload().to(dtype).eval()

    @torch.no_grad()
    def infer(inputs):
        outputs = tiny.answer(model, **{key: torch.tensor(value) for key, value in inputs.items()})
        return {key: value.float().numpy() for key, value in outputs.items()}

    return infer


@pytest.mark.parametrize("name", ["text-classification", "causal-lm", "image-classification"])
@pytest.mark.parametrize("seed", range(4))
def test_true_fp16_arithmetic_passes(builds, name, seed):
    trained = builds.train(name, seed=seed)
    probes = builds.build(trained).probes
    verdict = judge(probes, answers_of(in_torch(trained, torch.float16), probes))
    assert verdict.conclusive
    assert verdict.error > 0


@pytest.mark.parametrize("seed", range(4))
def test_true_bf16_arithmetic_passes_only_at_the_right_strength(builds, seed):
    """A classifier is the hardest case: its few values leave the most to chance."""
    trained = builds.train("text-classification", seed=seed)
    probes = builds.probes(trained, backend="tensorrt", precision="bf16")
    assert judge(probes, answers_of(in_torch(trained, torch.bfloat16), probes)).conclusive
    for scale in (0.0, 0.5, 2.0):
        with pytest.raises(Refusal, match="wrong answers"):
            judge(probes, answers_of(in_torch(trained, torch.bfloat16, scale), probes))


def test_an_adapter_weaker_than_the_noise_is_inconclusive_and_still_checked(builds):
    trained = builds.train("text-classification")
    weak = builds.build(trained, scale=1e-3)
    strong = builds.serve(builds.build(trained, precision="fp16"))

    assert not judge(weak.probes, answers_of(builds.serve(weak), weak.probes)).conclusive
    with pytest.raises(Refusal):
        judge(weak.probes, answers_of(strong, weak.probes))


@pytest.mark.parametrize("max_batch_size", [1, 3, 64])
def test_two_labels_get_enough_values_within_the_limits(builds, max_batch_size):
    trained = builds.train("text-classification")
    built = builds.build(trained, max_batch_size=max_batch_size, max_sequence_length=4)
    data = built.probes.to_bytes()
    probes = Probes.from_bytes(data)
    shapes = {probe.inputs["input_ids"].shape for probe in probes.requests}

    assert len({length for _, length in shapes}) == 2
    assert all(batch <= max_batch_size and length <= 4 for batch, length in shapes)
    assert sum(probe.expected["logits"].size for probe in probes.requests) >= 32
    assert probes.noise["logits"] > 0
    assert len(data) < 10_000
    assert judge(probes, answers_of(builds.serve(built), probes)).conclusive


def test_an_adapter_that_is_only_a_head_is_verified_by_it(builds):
    trained = builds.train("text-classification")
    scale_tensors(trained, 0, "lora_B")
    built = builds.build(trained)
    assert judge(built.probes, answers_of(builds.serve(built), built.probes)).conclusive


def test_trained_tokens_appear_in_the_probes(builds):
    trained = builds.train("sentence-embedding", trainable_token_indices=[90])
    scale_tensors(trained, 0, "lora_B")
    built = builds.build(trained)

    assert all(90 in probe.inputs["input_ids"] for probe in built.probes.requests)
    assert judge(built.probes, answers_of(builds.serve(built), built.probes)).conclusive


def test_an_adapter_that_changes_no_output_is_refused(builds):
    trained = builds.train("feature-extraction")
    scale_tensors(trained, 1e-12, "lora_B")
    with pytest.raises(Refusal, match="changes no output"):
        builds.build(trained)


def test_a_half_precision_model_that_gives_nan_is_rejected(builds):
    built = builds.build(builds.train("causal-lm"), precision="fp16")
    with built.files["adapter.data"].open("r+b") as weights:
        weights.write(np.float16("inf").tobytes())
    with pytest.raises(Refusal, match=r"NaN or infinity.*use bf16"):
        judge(built.probes, answers_of(builds.serve(built), built.probes))


def test_an_adapter_that_overflows_fp32_is_refused(builds):
    trained = builds.train("feature-extraction", target_modules=["query", "key"])
    scale_tensors(trained, 1e30, "lora_B")
    with pytest.raises(Refusal, match="NaN or infinity"):
        builds.build(trained)
