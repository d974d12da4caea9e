"""The NumPy forward pass against transformers and PEFT."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
import transformers

from tests.lora.models import CONFIGS, shake, train
from triton_lora.api.recipe import MergeOptions
from triton_lora.builder.llm import forward
from triton_lora.builder.llm.forward import Variant, next_logits
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import open_checkpoint
from triton_lora.lora.plan import plan_merge

# One starts another, two part ways, and one is long enough for slow rotations to show.
PROMPTS = [(5, 9, 7), (5, 9, 7, 11, 3), (5, 9, 8, 11), (4,), tuple(range(3, 33))]
ORIGINAL = {"original_max_position_embeddings": 64, "factor": 4.0, "rope_theta": 300.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", **ORIGINAL}


def write(folder, family="llama", **settings):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    sizes |= {"initializer_range": 0.3, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(family, **CONFIGS["llama"] | sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    shake(model.parameters())
    model.save_pretrained(folder)
    return model


def edit_config(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@torch.no_grad()
def assert_logits(found, model):
    expected = [model(input_ids=torch.tensor([prompt])).logits[0, -1] for prompt in PROMPTS]
    np.testing.assert_allclose(found, torch.stack(expected), atol=2e-4)


@pytest.mark.parametrize(
    ("family", "settings", "lora"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"bias": "all"}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "up_proj"]}),
        ("mistral", {"rms_norm_eps": 0.1}, {"use_dora": True}),
        ("qwen2", {"tie_word_embeddings": True}, {"use_rslora": True}),
        ("qwen3", {}, {"modules_to_save": ["lm_head", "q_norm"]}),
    ],
)
def test_each_family_with_and_without_an_adapter(tmp_path, family, settings, lora):
    model = write(tmp_path / "base", family, **settings)
    adapted = train(model, **{"task_type": "CAUSAL_LM", "target_modules": "all-linear"} | lora)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    base = open_checkpoint(tmp_path / "base")
    plan = plan_merge(tmp_path / "adapter", base.index, MergeOptions())

    merged = Variant({update.name: update for update in plan.updates})
    bare, changed = next_logits(base, [Variant(), merged], PROMPTS)

    assert_logits(bare, model)
    assert_logits(changed, adapted)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default", "rope_theta": 300.0},
        {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0},
        {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 300.0},
        LLAMA3,
        YARN,
        YARN | {"attention_factor": 1.3, "beta_fast": 4, "beta_slow": 2, "truncate": False},
        YARN | {"mscale": 2.0, "mscale_all_dim": 1.0},
    ],
)
def test_rope_variants_in_both_spellings(tmp_path, rope):
    model = write(tmp_path, rope_parameters=dict(rope), head_dim=16)
    assert_logits(next_logits(open_checkpoint(tmp_path), [Variant()], PROMPTS)[0], model)

    def as_before_transformers_5(config):
        scaling = config.pop("rope_parameters")
        scaling["type"] = scaling.pop("rope_type")
        return config | {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}

    edit_config(tmp_path, as_before_transformers_5)
    assert_logits(next_logits(open_checkpoint(tmp_path), [Variant()], PROMPTS)[0], model)


@pytest.mark.parametrize(
    ("change", "reason", "cause"),
    [
        ({"rope_parameters": {"type": "longrope"}}, "UnsupportedBase", "longrope"),
        ({"partial_rotary_factor": 0.5}, "UnsupportedBase", "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "UnsupportedBase", "gelu"),
        ({"model_type": "mixtral"}, "UnsupportedBase", "mixtral"),
        ({"architectures": ["LlamaModel"]}, "UnsupportedBase", "LlamaModel"),
        ({"rope_parameters": {"type": "yarn"}}, "CorruptBase", "factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "CorruptBase", "both rope_parameters"),
        ({"hidden_size": "wide"}, "CorruptBase", "hidden_size"),
        ({"num_hidden_layers": 3}, "CorruptBase", "model.layers.2"),
        ({"num_key_value_heads": 4}, "CorruptBase", "k_proj"),
    ],
)
def test_a_model_that_it_does_not_know_is_refused(tmp_path, change, reason, cause):
    write(tmp_path)
    edit_config(tmp_path, lambda config: config | change)

    with pytest.raises(Refusal, match=cause) as refusal:
        next_logits(open_checkpoint(tmp_path), [Variant()], PROMPTS)
    assert refusal.value.reason == reason


def test_memory_does_not_follow_the_size_of_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(forward, "_CHUNK_ELEMENTS", 1 << 17)
    model = write(tmp_path, vocab_size=16384, hidden_size=256, tie_word_embeddings=True)
    base = open_checkpoint(tmp_path)

    tracemalloc.start()
    try:
        exact, _ = next_logits(base, [Variant(), Variant(bits=8)], PROMPTS)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < base.tensors["model.embed_tokens.weight"].nbytes / 4
    assert_logits(exact, model)
