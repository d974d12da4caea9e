"""What `merge` says and does about an update that the written type rounds away."""

import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

from tests.lora.models import TOLERANCE, answer, error_of, load, tiny, train
from triton_lora.cli.main import app

# At this scale, the update is about 0.1% of the weights, and a step of bf16 is 0.4% to 0.8%.
WEAK = 0.001


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(dtype=torch.bfloat16, class_name="LlamaForCausalLM", **lora):
    # Wide enough that only a sample of each tensor is measured.
    tiny(class_name, hidden_size=256, head_dim=32).to(dtype).save_pretrained("base")
    model = load(getattr(transformers, class_name), "base")
    adapted = train(model, target_modules=["q_proj", "v_proj"], **lora)
    adapted.save_pretrained("adapter")
    return model, adapted


def run(scale, *options):
    command = ["merge", "--base", "base", "--adapter", "adapter", "--out", "out"]
    return CliRunner().invoke(app, [*command, "--scale", str(scale), *options])


def shares(text):
    return [float(each) / 100 for each in re.findall(r"([0-9.]+)%", text)]


@pytest.mark.parametrize("scale", [1, 0.03])
def test_the_printed_shares_are_those_of_the_written_file(scale):
    model, adapted = save()

    printed = run(scale).stdout

    with peft.helpers.rescale_adapter_scale(adapted, float(scale)):
        exact = adapted.merge_and_unload().state_dict()
    before, written = model.state_dict(), load_file("out/model.safetensors")
    update, left = (
        torch.cat([(each[name].float() - before[name]).ravel() for name in before])
        for each in (exact, written)
    )
    expected = [left @ update / (update @ update), (left - update).norm() / update.norm()]
    assert "Rounding to bf16 keeps" in printed
    assert shares(printed) == pytest.approx(list(map(float, expected)), abs=0.01)


def test_a_lost_update_is_refused_and_a_wider_type_holds_it(tmp_path):
    model, adapted = save()

    refusal = run(WEAK).exception
    assert (refusal.reason, (tmp_path / "out").exists()) == ("UpdateLostInRounding", False)
    assert "Set --dtype to fp32, or to fp16" in refusal.message
    assert shares(refusal.message)[0] < 0.5

    assert shares(run(WEAK, "--dtype", "float32").stdout) == [1, 0]
    # With no dtype of its own, so that the config must not lead back to bf16.
    merged = transformers.AutoModelForCausalLM.from_pretrained("out")
    with peft.helpers.rescale_adapter_scale(adapted, WEAK):
        assert error_of(answer(merged), answer(adapted), answer(model)) < TOLERANCE


def test_an_update_below_the_noise_of_a_narrower_type_is_refused():
    save(torch.float32)

    kept, error = shares(run(WEAK, "--dtype", "bf16").exception.message)

    assert kept > 0.9
    assert error > 1


def test_a_new_head_does_not_hide_the_loss():
    save(class_name="LlamaForSequenceClassification", task_type="SEQ_CLS")

    assert run(WEAK).exception.reason == "UpdateLostInRounding"


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bfloat16", torch.bfloat16)])
def test_every_tensor_and_the_config_get_the_type(name, dtype):
    save(torch.float32)

    run(1, "--dtype", name)

    assert {each.dtype for each in load_file("out/model.safetensors").values()} == {dtype}
    assert transformers.AutoConfig.from_pretrained("out").dtype == dtype
