"""What an adapter's config means by the release that saved it, and which fields mean nothing."""

import json

import pytest
import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file, save_file

from tests.lora.models import TOLERANCE, answer, error_of, load, merge, merge_error, tiny, train
from triton_lora.errors import Refusal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save(folder, model, adapted, without=(), **fields):
    model.save_pretrained(folder / "base")
    adapted.save_pretrained(folder / "adapter")
    path = folder / "adapter/adapter_config.json"
    config = {k: v for k, v in json.loads(path.read_text()).items() if k not in without}
    path.write_text(json.dumps(config | fields))


@pytest.mark.parametrize("is_old", [True, False])
@pytest.mark.parametrize(
    ("class_name", "settings", "targets"),
    [
        ("Gemma3ForCausalLM", {}, ["embed_tokens"]),
        ("Gemma4ForCausalLM", {}, ["embed_tokens", "embed_tokens_per_layer"]),
        ("BioGptForCausalLM", {}, ["embed_tokens"]),
        ("BioGptForCausalLM", {"scale_embedding": False}, ["embed_tokens"]),
    ],
)
def test_scaled_embedding(class_name, settings, targets, is_old, tmp_path, monkeypatch):
    model = tiny(class_name, **settings)
    adapted = train(model, target_modules=targets)
    save(tmp_path, model, adapted, without=["peft_version"] if is_old else [])
    if is_old:
        # This method is all that 0.18 added.
        monkeypatch.setattr(BaseTunerLayer, "_get_embed_scale", lambda self: None)

    assert merge_error(tmp_path, model, adapted) < TOLERANCE


def test_gemma_2_scaled_outside_its_embedding_under_old_releases(tmp_path):
    model = tiny("Gemma2ForCausalLM")
    adapted = train(model, target_modules=["embed_tokens"])
    save(tmp_path, model, adapted, without=["peft_version"])

    assert merge_error(tmp_path, model, adapted) < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "version", "cause"),
    [
        ({"target_modules": ["embed_tokens"], "use_dora": True}, None, "left the scale out"),
        ({"trainable_token_indices": [4]}, None, "left the scale out"),
        ({"target_modules": ["embed_tokens"]}, "0.17.2.dev0@UNKNOWN", "does not tell"),
    ],
)
def test_old_arithmetic_that_cannot_be_merged_is_refused(settings, version, cause, tmp_path):
    model = tiny("Gemma3ForCausalLM")
    save(tmp_path, model, train(model, **settings), peft_version=version)

    with pytest.raises(Refusal, match=cause):
        merge(tmp_path)


@pytest.mark.parametrize("version", ["0.22.0", "0.21.0", None])
def test_multihead_attention_is_what_peft_loads(version, tmp_path):
    model = tiny("SiglipVisionModel")
    adapted = train(model, target_modules=["head.attention"])
    save(
        tmp_path, model, adapted, ["peft_version"], **({"peft_version": version} if version else {})
    )
    loaded = type(adapted).from_pretrained(
        load(type(model), tmp_path / "base"), tmp_path / "adapter"
    )

    merge(tmp_path)

    pixels, merged = torch.randn(2, 3, 16, 16), load(type(model), tmp_path / "out")
    with torch.no_grad():
        outputs = [each(pixel_values=pixels).pooler_output for each in (merged, loaded, model)]
    assert error_of(*outputs) < TOLERANCE


def test_alpha_pattern_was_hidden_by_rank_pattern_before_0_14(tmp_path):
    model = tiny("LlamaForCausalLM")
    adapted = train(model, rank_pattern={"q_proj": 5})
    hidden = {"self_attn.q_proj": 100}
    save(tmp_path, model, adapted, ["peft_version", "lora_bias"], alpha_pattern=hidden)

    assert merge_error(tmp_path, model, adapted) < TOLERANCE


@pytest.mark.parametrize(
    "fields",
    [
        {"loftq_config": {"loftq_bits": 4, "loftq_iter": 1}},
        {"corda_config": {"corda_method": "ipm"}, "lora_ga_config": {"scale": "stable"}},
        {"megatron_config": {"tensor_model_parallel_size": 1}},
        {"use_qalora": True},
        {"target_parameters": ["mlp.experts.down_proj", "gate_up_proj"]},
        {"enable_lora": [True, False, True]},
        {"init_lora_weights": "Gaussian"},
    ],
)
def test_fields_that_training_never_used(fields, llama, tmp_path):
    save(tmp_path, *llama, **fields)

    assert merge_error(tmp_path, *llama) < TOLERANCE


@pytest.mark.parametrize("kept_in", ["checkpoint", "adapter"])
def test_layers_that_share_keys_and_values(kept_in, tmp_path):
    model = tiny("Gemma4ForCausalLM")
    adapted = train(model, target_modules=["q_proj", "k_proj", "v_proj"])
    save(tmp_path, model, adapted)
    file = tmp_path / ("base/model" if kept_in == "checkpoint" else "adapter/adapter_model")
    tensors = load_file(file := file.with_suffix(".safetensors"))
    unused = {
        name.replace("layers.0", "layers.2"): torch.zeros_like(tensor)
        for name, tensor in tensors.items()
        if "layers.0.self_attn.k_proj" in name
    }
    assert unused.keys() - tensors.keys()
    save_file(tensors | unused, file, {"format": "pt"})

    assert merge_error(tmp_path, model, adapted) < TOLERANCE


@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
@pytest.mark.parametrize("as_published", [True, False])
def test_text_adapter_on_a_multimodal_checkpoint(as_published, task, tmp_path):
    whole = tiny("Gemma3ForConditionalGeneration")
    whole.save_pretrained(tmp_path / "base", save_original_format=as_published)
    text = transformers.Gemma3ForCausalLM(whole.config.text_config).eval()
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    adapted = train(text, target_modules=["q_proj", "embed_tokens"], task_type=task)
    adapted.save_pretrained(tmp_path / "adapter")

    merge(tmp_path)

    merged = load(type(whole), tmp_path / "out")
    assert error_of(answer(merged), answer(adapted), answer(text)) < TOLERANCE


def test_multimodal_names_on_the_language_model_alone(llama, tmp_path):
    file = tmp_path / "adapter/adapter_model.safetensors"
    tensors = load_file(file)
    save_file(
        {k.replace(".layers.", ".language_model.layers."): v for k, v in tensors.items()}, file
    )

    assert merge_error(tmp_path, *llama) < TOLERANCE
