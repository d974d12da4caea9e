"""Probes against fp16 sums that are really taken step by step, in torch.

The builder's own model of such sums is a statistical one in ONNX, and shares nothing with this.
"""

from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from torch.utils._python_dispatch import TorchDispatchMode

from tests.builder.local_builds import Trained
from tests.builder.tiny_models import stand_in_for_training
from triton_lora.errors import Refusal
from triton_lora.verification.probes import NOISE_ALLOWANCE, Probe, Probes, joined, judge

aten = torch.ops.aten


class Fp16Sums(TorchDispatchMode):
    """Every matrix product rounds its running sum to fp16 after `step` products. None: once."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def product(self, left, right):
        total, step = torch.zeros((), dtype=torch.float16), self.step or left.shape[-1]
        for at in range(0, left.shape[-1], step):
            part = left[..., at : at + step].float() @ right[..., at : at + step, :].float()
            total = part.add_(total).half()
        return total

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function in (aten.mm.default, aten.bmm.default):
            return self.product(*arguments)
        if function is aten.addmm.default:
            return self.product(*arguments[1:]) + arguments[0]
        return function(*arguments, **(options or {}))


def train(builds, loader, base, task, targets, step):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=targets)
    model = peft.get_peft_model(loader.from_pretrained(base), config)
    stand_in_for_training(model, step)
    model.save_pretrained(adapter := builds.folder())
    return Trained(task, base, adapter, None)


def answers(loader, trained, probes, step, scale=1.0):
    base = loader.from_pretrained(trained.base, attn_implementation="eager")
    model = peft.PeftModel.from_pretrained(base, trained.adapter)
    with peft.helpers.rescale_adapter_scale(model, scale):
        model = model.merge_and_unload().half().eval()
    with torch.no_grad(), Fp16Sums(step):
        asked = ({k: torch.tensor(v) for k, v in each.inputs.items()} for each in probes.requests)
        return [{"logits": model(**each).logits.float().numpy()} for each in asked]


def error_of(probes, found):
    expected = joined(each.expected["logits"] for each in probes.requests)
    return np.linalg.norm(joined(each["logits"] for each in found) - expected)


def assert_only_the_right_strength_passes(loader, trained, probes, step):
    probes = Probes.from_bytes(probes.to_bytes())
    right = answers(loader, trained, probes, step)
    assert judge(probes, right).conclusive
    for scale in (0.5, 2.0):
        with pytest.raises(Refusal, match="wrong answers"):
            judge(probes, answers(loader, trained, probes, step, scale))
    return error_of(probes, right) / probes.noise["logits"]


@pytest.fixture(scope="module")
def wide(builds):
    """The error of a sum grows with its length, so the tiny models would not show it."""
    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=100, n_embd=512, n_layer=1, n_head=4, n_positions=32)
    hf.GPT2LMHeadModel(config).save_pretrained(base := builds.folder())
    trained = train(builds, hf.AutoModelForCausalLM, base, "causal-lm", ["c_attn"], 0.002)
    return trained, builds.probes(trained, precision="fp16")


@pytest.mark.parametrize("step", [None, 16, 8, 4, 1])
def test_only_the_right_strength_passes_however_sums_are_kept(wide, step):
    times_the_noise = assert_only_the_right_strength_passes(hf.AutoModelForCausalLM, *wide, step)
    if step and step <= 4:
        assert times_the_noise > NOISE_ALLOWANCE


@pytest.mark.release
@pytest.mark.parametrize("strength", [0.01, 0.02])
def test_the_same_holds_for_distilgpt2(builds, strength):
    patterns = ["config.json", "model.safetensors"]
    base = Path(snapshot_download("distilbert/distilgpt2", allow_patterns=patterns))
    loader = hf.AutoModelForCausalLM
    trained = train(builds, loader, base, "causal-lm", ["c_attn"], strength)
    probes = builds.probes(trained, precision="fp16")
    for step in (None, 16, 8):
        assert_only_the_right_strength_passes(loader, trained, probes, step)


@pytest.mark.release
def test_convolutions_get_the_noise_of_their_sums_too(builds):
    probes = builds.probes(builds.train("diffusion-unet"), precision="fp16")
    assert 1.5 < probes.summing_noise["out_sample"] / probes.noise["out_sample"] < 20


def test_the_allowance_follows_the_noise_that_an_engine_shows():
    effect, noise = np.ones((16, 2)), np.random.default_rng(0).standard_normal((16, 2))
    size, noise = np.linalg.norm(effect), noise - noise.mean()
    probe = Probe({}, {"y": 0 * effect}, {"y": effect})
    probes = Probes([probe], {"y": 0.2 * size}, {"y": 1.5 * size})

    assert judge(probes, [{"y": effect + 0.2 * noise}]).conclusive
    with pytest.raises(Refusal, match=r"0\.50 times its strength"):
        judge(probes, [{"y": 0.5 * effect + 0.2 * noise}])
    assert not judge(probes, [{"y": 0.7 * effect + 1.5 * noise}]).conclusive
