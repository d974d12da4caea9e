"""Several adapters at once, against PEFT and diffusers with all of them active."""

import copy
import json

import diffusers
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from tests.lora.models import TOLERANCE, answer, error_of, load, shake, tiny
from triton_lora.cli.main import app
from triton_lora.errors import Refusal
from triton_lora.sandbox.demo.styles import generate, toy_pipeline, write_style


def command(name, folder, adapters, *options):
    words = [name, f"--base={folder / 'base'}", f"--out={folder / 'out'}", *options]
    return CliRunner().invoke(app, [*words, *(f"--adapter={folder / each}" for each in adapters)])


def train(folder, kind, **configs):
    model = tiny(kind)
    model.save_pretrained(folder / "base")
    for name, config in configs.items():
        alone = peft.get_peft_model(copy.deepcopy(model), config)
        shake(each for each in alone.parameters() if each.requires_grad)
        alone.save_pretrained(folder / name)
    return model


def lora(*modules, **more):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": list(modules)} | more)


@pytest.mark.parametrize(
    ("kind", "configs"),
    [
        (
            "LlamaForCausalLM",
            [lora("q_proj", "v_proj"), lora("v_proj", "up_proj", r=5), lora("v_proj")],
        ),
        ("GPT2LMHeadModel", [lora("c_attn", fan_in_fan_out=True)] * 3),
        ("BertModel", [lora("query", "word_embeddings"), lora("word_embeddings"), lora("key")]),
    ],
)
def test_merge_equals_peft_with_all_active(tmp_path, kind, configs):
    scales = {"a": 0.8, "b": -0.5, "c": 0}
    model = train(tmp_path, kind, **dict(zip(scales, configs, strict=True)))
    both = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "a", "a")
    for name in "bc":
        both.load_adapter(tmp_path / name, name)
    both.base_model.set_adapter(list(scales))
    for layer in (each for each in both.modules() if isinstance(each, peft.tuners.lora.LoraLayer)):
        for name, scale in scales.items():
            layer.set_scale(name, scale)

    result = command("merge", tmp_path, scales, *(f"--scale={each}" for each in scales.values()))

    assert result.exit_code == 0, result.exception
    merged = load(type(model), tmp_path / "out")
    assert error_of(answer(merged), answer(both.eval()), answer(model)) < TOLERANCE


def test_loha_adds_to_lora_and_each_is_recorded(tmp_path):
    layer, unet = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q", toy_pipeline().unet
    unet.save_pretrained(tmp_path / "base")
    shapes = {"lora_up.weight": (16, 2), "lora_down.weight": (2, 16)}
    lora = {name: torch.randn(shape) for name, shape in shapes.items()}
    loha = {
        f"hada_w{n}_{side}": torch.randn(e)
        for n in "12"
        for side, e in zip("ab", shapes.values(), strict=True)
    }
    for name, tensors in (("a", lora), ("b", loha)):
        key = f"lora_unet_{layer.replace('.', '_')}"
        save_file({f"{key}.{part}": each for part, each in tensors.items()}, tmp_path / name)
    (up, down), (a, b, c, d) = lora.values(), loha.values()

    assert command("merge", tmp_path, "ab", "--scale=2", "--scale=3").exit_code == 0

    merged = type(unet).from_pretrained(tmp_path / "out").get_submodule(layer).weight
    added = 2 * up @ down + 3 * (a @ b) * (c @ d)
    torch.testing.assert_close(merged, unet.get_submodule(layer).weight + added)
    assert len(json.loads((tmp_path / "out/config.json").read_text())["_merged_adapters"]) == 2


def test_a_pipeline_equals_diffusers_set_adapters(tmp_path):
    pipeline = toy_pipeline()
    pipeline.save_pretrained(tmp_path / "base")
    write_style(tmp_path / "a", 1, "unet")
    write_style(tmp_path / "b", 2, "unet", "text_encoder", rank=2)
    bare = generate(pipeline)
    for name in "ab":
        pipeline.load_lora_weights(tmp_path / name, adapter_name=name)
    pipeline.set_adapters(["a", "b"], [0.8, 0.5])

    assert command("merge", tmp_path, "ab", "--scale=0.8", "--scale=0.5").exit_code == 0

    merged, right = (
        diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out"),
        generate(pipeline),
    )
    assert np.abs(generate(merged) - right).max() < 1e-3 * np.abs(bare - right).max()


def test_pack_joins_the_ranks(tmp_path):
    train(tmp_path, "LlamaForCausalLM", a=lora("q_proj"), b=lora("q_proj", "v_proj", r=3))

    assert command("pack", tmp_path, "ab", "--scale=2").exit_code == 0

    rows = np.load(tmp_path / "out/model.lora_config.npy")[0].tolist()
    assert rows == [[1, 0, 5], [3, 0, 3], [1, 1, 5], [3, 1, 3]]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (lora("query", use_dora=True), "DoRA"),
        (lora("key", modules_to_save=["pooler"]), "their own pooler.dense"),
    ],
)
def test_what_has_no_sum_is_refused(tmp_path, second, expected):
    train(tmp_path, "BertModel", a=lora("query", modules_to_save=["pooler"]), b=second)
    refusal = command("merge", tmp_path, "ab").exception

    assert isinstance(refusal, Refusal)
    assert (refusal.reason, expected in refusal.message) == ("StackConflict", True)
    assert not (tmp_path / "out").exists()


def test_a_refusal_says_which_adapter_and_the_options_must_add_up(tmp_path):
    train(tmp_path, "BertModel", a=lora("query"))
    (tmp_path / "b").mkdir()

    assert "Adapter 2 of the stack" in str(command("merge", tmp_path, "ab").exception)
    assert "at most 8" in str(command("merge", tmp_path, "a" * 9).exception)
    assert command("merge", tmp_path, "aaa", "--scale=1", "--scale=2").exit_code == 2


def test_a_text_encoder_takes_the_same_stack_although_one_style_has_no_part_for_it(tmp_path):
    toy_pipeline().text_encoder.save_pretrained(tmp_path / "base")
    write_style(tmp_path / "a", 1, "unet")
    right = write_style(tmp_path / "b", 2, "unet", "text_encoder").text_encoder

    assert "every component" in str(command("merge", tmp_path, "aa", "--skip=unet").exception)
    assert command("merge", tmp_path, "ab", "--skip=unet").exit_code == 0

    ids = torch.arange(8)[None]
    torch.testing.assert_close(load(type(right), tmp_path / "out")(ids)[0], right(ids)[0])
