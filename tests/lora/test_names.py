"""The resolver, beside what transformers itself does when it loads a checkpoint."""

import pytest
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from tests.lora.generate_families import generate
from tests.lora.models import tiny
from triton_lora.lora.base.checkpoint import read_base_index
from triton_lora.lora.base.families import TABLE
from triton_lora.lora.names import NameResolver


def test_table_matches_the_installed_transformers():
    assert TABLE.read_text() == generate(), "run: python -m tests.lora.generate_families"


@pytest.mark.parametrize(
    "class_name",
    [
        "BeitForImageClassification",
        "BertForPreTraining",
        "CLIPModel",
        "CLIPTextModel",
        "CLIPTextModelWithProjection",
        "CLIPVisionModelWithProjection",
        "DeiTModel",
        "Dinov2ForImageClassification",
        "GPTNeoXForCausalLM",
        "LlavaForConditionalGeneration",
        "SegformerForSemanticSegmentation",
        "SiglipVisionModel",
        "SwinModel",
        "T5Model",
        "ViTForImageClassification",
    ],
)
def test_checkpoint_and_module_names_meet_in_both_directions(class_name, tmp_path):
    model = tiny(class_name)
    model.save_pretrained(tmp_path)
    base, modules = read_base_index(tmp_path), model.state_dict()
    renames = [t for t in get_model_conversion_mapping(model) if isinstance(t, WeightRenaming)]
    module_of = {
        name: rename_source_key(name, renames, [], model.base_model_prefix, modules)[0]
        for name in base.tensors
    }
    to_checkpoint = NameResolver(base.tensors, base.config)
    to_module = NameResolver(modules, base.config)

    assert {name: to_module.resolve(name) for name in module_of} == module_of
    assert [to_checkpoint.resolve(module) for module in module_of.values()] == list(module_of)


@pytest.mark.parametrize(
    ("model_type", "one", "other"),
    [
        ("bert", "bert.embeddings.LayerNorm.gamma", "embeddings.LayerNorm.weight"),
        ("gpt2", "h.0.attn.c_attn.weight", "transformer.h.0.attn.c_attn.weight"),
        ("clip_text_model", "text_model.final_layer_norm.bias", "final_layer_norm.bias"),
        ("vit", "encoder.layer.3.output.dense.weight", "vit.layers.3.mlp.fc2.weight"),
        ("vit", "vit.encoder.layer.3.output.dense.weight", "layers.3.mlp.fc2.weight"),
        ("from-remote-code", "transformer.blocks.0.weight", "blocks.0.weight"),
    ],
)
def test_renames_and_prefixes_combine(model_type, one, other):
    config = {"model_type": model_type}

    assert NameResolver([one], config).resolve(other) == one
    assert NameResolver([other], config).resolve(one) == other


@pytest.mark.parametrize(
    ("model_type", "names", "wanted"),
    [
        ("t5", ["encoder.block.0.weight"], "decoder.block.0.weight"),
        ("bert", ["bert.pooler.dense.weight"], "dense.weight"),
        (
            "kimi_k25",
            ["vision_tower.encoder.blocks.0.mlp.fc1.bias"],
            "model.vision_tower.layers.0.mlp.fc1.bias",
        ),
        ("clip", ["text_model.encoder.weight", "vision_model.encoder.weight"], "encoder.weight"),
        ("clip_text_model", ["text_model.encoder.weight"], "vision_model.encoder.weight"),
        ("clip_text_model", ["encoder.weight"], "vision_model.encoder.weight"),
    ],
)
def test_another_tensor_or_one_of_several_is_no_match(model_type, names, wanted):
    assert NameResolver(names, {"model_type": model_type}).resolve(wanted) is None
