"""Bases that bitsandbytes saved, against its own dequantisation. See generate_four_bit.py."""

import json

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.lora.models import TOLERANCE, answer, error_of, load, train
from tests.lora.precision.generate_four_bit import FOLDER, KINDS
from tests.sources.samples import fails
from triton_lora.api.recipe import MergeOptions
from triton_lora.lora.base.checkpoint import open_checkpoint
from triton_lora.lora.merge import prepare_merge, write_plain

WEIGHT = "model.layers.0.mlp.down_proj.weight"


def save_base(kind, folder, change=lambda tensors, config: None):
    """Gives the model that QLoRA trains on."""
    with safe_open(FOLDER / f"{kind}.safetensors", "pt") as file:
        config = json.loads(file.metadata()["config"])
    tensors = load_file(FOLDER / f"{kind}.safetensors")
    names = [name for name in tensors if name.startswith("dequantised.")]
    plain = {name.partition(".")[2]: tensors.pop(name) for name in names}
    settings = {key: value for key, value in config.items() if key != "quantization_config"}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings)).float().eval()
    model.load_state_dict(plain)
    change(tensors, config)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_a_merge_answers_as_the_adapter_on_the_dequantised_base(kind, tmp_path):
    model = save_base(kind, tmp_path / "base")
    adapted = train(model, target_modules=["q_proj", "down_proj"])
    adapted.save_pretrained(tmp_path / "adapter")

    prepared = prepare_merge(tmp_path / "base", tmp_path / "adapter", MergeOptions())
    prepared.write(tmp_path / "out", precision="fp32")

    merged = load(type(model), tmp_path / "out")
    assert error_of(answer(merged), answer(adapted), answer(model)) < TOLERANCE


@pytest.mark.parametrize("kind", KINDS)
def test_every_weight_has_the_bits_that_bitsandbytes_gives(kind, tmp_path):
    expected = save_base(kind, tmp_path / "base").state_dict()
    base = open_checkpoint(tmp_path / "base")

    write_plain(base, tmp_path / "out")

    found = load_file(tmp_path / "out/model.safetensors")
    assert {each.dtype for each in found.values()} == {KINDS[kind][2]}
    torch.testing.assert_close({n: t.float() for n, t in found.items()}, expected, rtol=0, atol=0)
    # The first of these rows starts in the middle of a byte.
    assert torch.equal(torch.tensor(base.tensors[WEIGHT].rows(3, 8)), expected[WEIGHT][3:8])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda tensors, _: tensors.pop(f"{WEIGHT}.nested_absmax"), "CorruptBase"),
        (lambda tensors, _: tensors.update({WEIGHT: tensors[WEIGHT][1:].clone()}), "CorruptBase"),
        (
            lambda tensors, _: tensors.pop(f"{WEIGHT}.quant_state.bitsandbytes__nf4"),
            "UnsupportedBase",
        ),
        (
            lambda _, config: config.update(quantization_config={"load_in_8bit": True}),
            "UnsupportedBase",
        ),
    ],
)
def test_a_damaged_or_other_quantisation_is_refused(change, reason, tmp_path):
    save_base("nf4-double", tmp_path / "base", change)

    with fails(reason):
        open_checkpoint(tmp_path / "base")
