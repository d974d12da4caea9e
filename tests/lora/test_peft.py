"""Adapters that PEFT wrote must answer, once merged, as they did unmerged."""

import json

import pytest
import torch
import transformers
from peft.helpers import rescale_adapter_scale
from safetensors.torch import load_file, save_file

from tests.lora.models import (
    TOLERANCE,
    VOCABULARY,
    answer,
    error_of,
    load,
    merge,
    merge_error,
    shake,
    tiny,
    train,
)
from triton_lora.errors import Refusal
from triton_lora.lora.formats import tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ALL = "all-linear"
TIED = {"tie_word_embeddings": True}
CASES = {
    "rslora": ("Qwen2ForCausalLM", {}, ALL, {"use_rslora": True}),
    "patterns": (
        "Gemma2ForCausalLM",
        {},
        ALL,
        {
            "rank_pattern": {"1.mlp.up_proj": 5},
            "alpha_pattern": {"0.self_attn.q_proj": 11, "[qk]_proj": 2},
        },
    ),
    "some-layers": ("OPTForCausalLM", {}, ["fc1"], {"layers_to_transform": [1]}),
    "dora": ("BloomForCausalLM", {}, ALL, {"use_dora": True}),
    "dora-conv1d": ("GPT2LMHeadModel", {}, ALL, {"use_dora": True}),
    "dora-embedding": ("LlamaForCausalLM", {}, ["embed_tokens"], {"use_dora": True}),
    "dora-convolution": ("ResNetModel", {}, ["convolution"], {"use_dora": True}),
    "linear-under-conv1d-names": ("GPTNeoForCausalLM", {"intermediate_size": 16}, ALL, {}),
    "conv1d-and-tied-head": ("GPT2LMHeadModel", {}, ["c_proj", "lm_head"], {}),
    "renamed-head": ("GPTNeoXForCausalLM", {}, ["dense", "lm_head"], {}),
    "tied-embedding": ("Gemma2ForCausalLM", {}, ["embed_tokens"], {}),
    "tied-both": ("LlamaForCausalLM", TIED, ["embed_tokens", "lm_head"], {}),
    "kept-tied": ("LlamaForCausalLM", TIED, ["embed_tokens"], {"ensure_weight_tying": True}),
    "tied-with-bias": ("RobertaForMaskedLM", {}, ["word_embeddings"], {}),
    "saved-embedding": ("OPTForCausalLM", {}, ["fc1"], {"modules_to_save": ["embed_tokens"]}),
    "saved-head": ("Qwen2ForCausalLM", TIED, ["q_proj"], {"modules_to_save": ["lm_head"]}),
    "saved-and-kept-tied": (
        "LlamaForCausalLM",
        TIED,
        ["q_proj"],
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "saved-norms": ("LlamaForCausalLM", {}, ["q_proj"], {"modules_to_save": ["input_layernorm"]}),
    "saved-batch-norm": (
        "ResNetModel",
        {},
        ["convolution"],
        {"modules_to_save": ["normalization"]},
    ),
    "tokens": ("LlamaForCausalLM", {}, ["q_proj"], {"trainable_token_indices": [40, 7]}),
    "tied-tokens": ("GPT2LMHeadModel", {}, ["c_fc"], {"trainable_token_indices": {"wte": [9, 4]}}),
    "all-biases": ("BertForMaskedLM", {}, ["query"], {"bias": "all"}),
    "own-biases": ("OPTForCausalLM", {}, ["v_proj"], {"bias": "lora_only"}),
    "lora-bias": ("DistilBertModel", {}, ["v_lin"], {"lora_bias": True}),
    "shared-layers": ("AlbertModel", {}, ALL, {}),
    "orthogonal-init": ("BertModel", {}, ["value"], {"r": 4, "init_lora_weights": "orthogonal"}),
    "mica-init": ("BertModel", {}, ["value"], {"init_lora_weights": "mica"}),
    "nora-init": ("BertModel", {}, ["value"], {"init_lora_weights": "nora"}),
    "t5": ("T5ForConditionalGeneration", {}, ALL, {"task_type": "SEQ_2_SEQ_LM"}),
    "bart": ("BartForConditionalGeneration", {}, ["q_proj", "fc2"], {}),
    "vit": ("ViTForImageClassification", {}, ALL, {"modules_to_save": ["classifier"]}),
    "vit-patches": ("ViTModel", {}, ["projection"], {}),
    "swin": ("SwinForImageClassification", {}, ALL, {}),
    "dinov2": ("Dinov2Model", {}, ALL, {}),
    "clip-text": ("CLIPTextModel", {}, ALL, {}),
    "llava": ("LlavaForConditionalGeneration", {}, ["q_proj", "lm_head"], {}),
}


@pytest.fixture(autouse=True)
def _many_blocks(monkeypatch):
    """Blocks of a few rows, so that every case crosses their edges."""
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 100)


@pytest.mark.parametrize("case", CASES)
def test_merge_answers_as_the_unmerged_adapter(case, tmp_path):
    class_name, model_settings, targets, settings = CASES[case]
    model = tiny(class_name, **model_settings)
    model.save_pretrained(tmp_path / "base")
    adapted = train(model, target_modules=targets, **settings)
    adapted.save_pretrained(tmp_path / "adapter")

    assert merge_error(tmp_path, model, adapted) < TOLERANCE


@pytest.mark.parametrize(
    ("saved_as", "trained_as", "task"),
    [
        ("BertModel", "BertForSequenceClassification", "SEQ_CLS"),
        ("BertForMaskedLM", "BertForTokenClassification", "TOKEN_CLS"),
        ("BertForSequenceClassification", "BertForSequenceClassification", "SEQ_CLS"),
        ("DistilBertForMaskedLM", "DistilBertForSequenceClassification", "SEQ_CLS"),
        ("RobertaForMaskedLM", "RobertaForSequenceClassification", "SEQ_CLS"),
        ("ModernBertForMaskedLM", "ModernBertForSequenceClassification", "SEQ_CLS"),
        ("LlamaForCausalLM", "LlamaForSequenceClassification", "SEQ_CLS"),
        ("GPT2Model", "GPT2ForSequenceClassification", "SEQ_CLS"),
        ("ViTModel", "ViTForImageClassification", None),
    ],
)
def test_adapter_brings_its_own_head(saved_as, trained_as, task, tmp_path):
    tiny(saved_as).save_pretrained(tmp_path / "base")
    model = getattr(transformers, trained_as).from_pretrained(
        tmp_path / "base", num_labels=5, ignore_mismatched_sizes=True
    )
    targets = r".*\.(query|q_lin|q_proj|Wqkv|c_attn)"
    saved = None if task else ["classifier"]
    adapted = train(model, target_modules=targets, task_type=task, modules_to_save=saved)
    adapted.save_pretrained(tmp_path / "adapter")

    assert merge_error(tmp_path, model, adapted) < TOLERANCE
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.num_labels, config.architectures) == (5, [trained_as])


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_a_classifier_with_every_bias_trained_has_no_spare_tensors(family, tmp_path):
    model = tiny(f"{family}ForSequenceClassification")
    model.save_pretrained(tmp_path / "base")
    adapted = train(model, target_modules=["query"], task_type="SEQ_CLS", bias="all")
    adapted.save_pretrained(tmp_path / "adapter")

    assert merge_error(tmp_path, model, adapted) < TOLERANCE
    merged, base = (load_file(tmp_path / each / "model.safetensors") for each in ("out", "base"))
    assert merged.keys() == base.keys()


def test_head_on_a_random_pooler_is_refused(tmp_path):
    tiny("BertForMaskedLM").save_pretrained(tmp_path / "base")
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    train(model, task_type="SEQ_CLS").save_pretrained(tmp_path / "adapter")

    with pytest.raises(Refusal, match=r"pooler\.dense\.weight.*modules_to_save"):
        merge(tmp_path)


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("LlamaForCausalLM", {}),
        ("Gemma2ForCausalLM", {}),
        ("Gemma2ForCausalLM", {"trainable_token_indices": [VOCABULARY + 1]}),
        ("GPT2LMHeadModel", {"modules_to_save": ["wte", "lm_head"]}),
        ("BertForMaskedLM", {}),
        ("T5ForConditionalGeneration", {}),
        ("BartForConditionalGeneration", {}),
    ],
)
def test_grown_vocabulary_comes_with_its_tokenizer(class_name, settings, tmp_path):
    model = tiny(class_name)
    model.save_pretrained(tmp_path / "base")
    (tmp_path / "base/vocab.txt").write_text("old")
    model.resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
    shake(model.get_input_embeddings().parameters())
    adapted = train(model, **settings)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    (tmp_path / "adapter/tokenizer.json").write_text("{}")

    assert merge_error(tmp_path, model, adapted) < TOLERANCE
    assert (tmp_path / "out/tokenizer.json").exists()
    assert not (tmp_path / "out/vocab.txt").exists()


def test_tied_sides_of_an_encoder_decoder_cannot_part(tmp_path):
    model = tiny("T5ForConditionalGeneration")
    model.save_pretrained(tmp_path / "base")
    train(model, target_modules=["lm_head"]).save_pretrained(tmp_path / "adapter")

    with pytest.raises(Refusal, match="cannot be untied"):
        merge(tmp_path)


@pytest.mark.parametrize("model_type", ["from-remote-code", "blip-2"])
def test_tie_that_the_table_lacks_is_inferred_or_refused(model_type, tmp_path):
    model = tiny("Gemma2ForCausalLM")
    model.save_pretrained(tmp_path / "base")
    train(model, target_modules=["embed_tokens"]).save_pretrained(tmp_path / "adapter")
    config = model.config.to_dict() | {"model_type": model_type}
    (tmp_path / "base/config.json").write_text(json.dumps(config))

    if model_type == "blip-2":
        with pytest.raises(Refusal, match="ties to its head"):
            merge(tmp_path)
    else:
        assert merge(tmp_path).plans[""].config_changes == {"tie_word_embeddings": False}


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"lora_bias": True}])
def test_scale_is_pefts_own(settings, tmp_path):
    model = tiny("BertModel")
    model.save_pretrained(tmp_path / "base")
    adapted = train(model, **settings)
    adapted.save_pretrained(tmp_path / "adapter")

    with rescale_adapter_scale(adapted, -0.6):
        assert merge_error(tmp_path, model, adapted, scale=-0.6) < TOLERANCE


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", "base_model.model._orig_mod."),
        ("base_model.model.", "_orig_mod.module.base_model.model."),
        ("base_model.model.", "base_model.model.base_model.model."),
        ("base_model.model.", ""),
        (".model.model.", ".model."),
        (".self_attn.", "._checkpoint_wrapped_module._fsdp_wrapped_module.self_attn."),
        (".weight", ".default.weight"),
    ],
)
def test_wrappers_leave_their_names_in_keys(old, new, llama, tmp_path):
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({k.replace(old, new): v.clone() for k, v in load_file(file).items()}, file)

    assert merge_error(tmp_path, *llama) < TOLERANCE


def test_early_config_that_another_program_saved_again(llama, tmp_path):
    config = {"r": 3.0, "lora_alpha": 7, "enable_lora": None, "merge_weights": False}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config), encoding="utf-16")

    assert merge_error(tmp_path, *llama) < TOLERANCE


def test_alpha_stands_in_for_a_lost_config(llama, tmp_path):
    (tmp_path / "adapter/adapter_config.json").unlink()

    with pytest.raises(Refusal, match=r"adapter_config\.json is missing"):
        merge(tmp_path)
    assert merge_error(tmp_path, *llama, alpha=7) < TOLERANCE


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_half_precision_base_is_rounded_once(dtype, tmp_path):
    model = tiny("LlamaForCausalLM").to(dtype)
    model.save_pretrained(tmp_path / "base", max_shard_size="4KB", variant="fp16")
    adapted = train(model.float(), target_modules=ALL)
    adapted.save_pretrained(tmp_path / "adapter")

    merge(tmp_path)

    assert len(list(tmp_path.glob("out/model-*.safetensors"))) > 1
    merged = load(type(model), tmp_path / "out")
    torch.testing.assert_close(
        merged.state_dict(), adapted.merge_and_unload().to(dtype).float().state_dict()
    )


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_base_with_old_names_and_both_tied_sides(zipped, tmp_path):
    model = tiny("BertForMaskedLM")
    model.config.architectures = ["BertForMaskedLM"]
    model.config.save_pretrained(tmp_path / "base")
    weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): (
            tensor.T.contiguous().T if tensor.ndim == 2 else tensor
        )
        for name, tensor in model.state_dict().items()
    }
    torch.save(weights, tmp_path / "base/pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    adapted = train(model, target_modules=["word_embeddings", "value"], bias="all")
    adapted.save_pretrained(tmp_path / "adapter", safe_serialization=False)

    merge(tmp_path)

    merged = load(type(model), tmp_path / "out")
    assert error_of(answer(merged), answer(adapted), answer(model)) < TOLERANCE
