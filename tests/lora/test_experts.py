"""Mixtures of experts, however the adapter and the checkpoint each store them."""

import copy
import json

import pytest
import torch
from peft.tuners.lora.layer import ParamWrapper
from safetensors.torch import save_file

from tests.lora.models import TOLERANCE, merge, merge_error, tiny, train
from triton_lora.errors import Refusal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BOTH = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": []}
DOWN = {"target_parameters": ["experts.down_proj"], "target_modules": []}
CASES = {
    "usual-targets": ("Qwen3MoeForCausalLM", {}, {"target_modules": "all-linear"}),
    "mixtral-names": ("MixtralForCausalLM", {}, {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "shared-experts": (
        "Qwen2MoeForCausalLM",
        {},
        {"target_modules": ["gate_proj", "up_proj", "down_proj"], "use_rslora": True},
    ),
    "square": ("MixtralForCausalLM", {"intermediate_size": 16}, DOWN),
    "one-layer": (
        "Qwen3MoeForCausalLM",
        {},
        {"target_parameters": ["1.mlp.experts.gate_up_proj"], "target_modules": ["q_proj"]},
    ),
    "patterns": ("MixtralForCausalLM", {}, BOTH | {"alpha_pattern": {"down_proj": 2}}),
    "gpt-oss": ("GptOssForCausalLM", {}, BOTH),
    "gpt-oss-square": ("GptOssForCausalLM", {}, DOWN),
    "llama4": ("Llama4ForCausalLM", {}, BOTH),
    "llama4-square": ("Llama4ForCausalLM", {"intermediate_size": 16}, DOWN),
    "renamed-stack": ("GraniteMoeForCausalLM", {}, BOTH),
}


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_target_parameters_answer_as_unmerged(case, as_published, tmp_path):
    class_name, model_settings, settings = CASES[case]
    model = tiny(class_name, **model_settings)
    model.save_pretrained(tmp_path / "base", save_original_format=as_published)
    adapted = train(model, **settings)
    adapted.save_pretrained(tmp_path / "adapter")

    assert any(isinstance(module, ParamWrapper) for module in adapted.modules())
    assert merge_error(tmp_path, model, adapted) < TOLERANCE


@pytest.mark.parametrize(
    ("class_name", "settings", "version", "swapped"),
    [
        ("MixtralForCausalLM", DOWN, "0.18.1", False),
        ("MixtralForCausalLM", DOWN, None, False),
        ("GptOssForCausalLM", DOWN, "0.19.0", True),
        ("GptOssForCausalLM", DOWN, "0.17.2.dev0@abc", False),
    ],
)
def test_square_experts_turn_as_their_release_had_it(
    class_name, settings, version, swapped, tmp_path
):
    model = tiny(class_name, intermediate_size=16)
    model.save_pretrained(tmp_path / "base")
    adapted = train(model, **settings)
    for module in adapted.modules():
        if isinstance(module, ParamWrapper):
            module._did_swap_in_out_features = swapped
    adapted.peft_config["default"].peft_version = version
    adapted.save_pretrained(tmp_path / "adapter")

    assert merge_error(tmp_path, model, adapted) < TOLERANCE


def test_another_number_of_experts_is_refused(tmp_path):
    tiny("MixtralForCausalLM", num_local_experts=9).save_pretrained(tmp_path / "base")
    train(tiny("MixtralForCausalLM"), **BOTH).save_pretrained(tmp_path / "adapter")

    with pytest.raises(Refusal, match="the base's 9 experts"):
        merge(tmp_path)


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("trainer", ["transformers 4", "mlx-lm"])
def test_factors_for_each_expert(trainer, as_published, tmp_path):
    model = tiny("Qwen3MoeForCausalLM")
    model.save_pretrained(tmp_path / "base", save_original_format=as_published)
    adapted, file = copy.deepcopy(model), {}
    experts = adapted.model.layers[1].mlp.experts
    weights = {"up_proj": experts.gate_up_proj.data[:, 12:], "down_proj": experts.down_proj.data}
    for name, weight in weights.items():
        down, up = torch.randn(3, 2, weight.shape[2]), torch.randn(3, weight.shape[1], 2)
        weight += 0.5 * up @ down
        if trainer == "mlx-lm":
            key = f"model.layers.1.mlp.switch_mlp.{name}"
            file |= {f"{key}.lora_a": down, f"{key}.lora_b": up}
            continue
        for n in range(3):
            key = f"base_model.model.model.layers.1.mlp.experts.{n}.{name}"
            file |= {f"{key}.lora_A.weight": down[n].clone(), f"{key}.lora_B.weight": up[n].clone()}
    config = {"r": 2, "lora_alpha": 1}
    if trainer == "mlx-lm":
        config = {"lora_parameters": {"rank": 2, "scale": 0.5}}
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config))
    save_file(file, tmp_path / "adapter/adapter_model.safetensors")

    assert merge_error(tmp_path, model, adapted) < TOLERANCE
