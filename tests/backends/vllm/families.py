"""Tiny models of families beyond Llama's, each with what sets it apart."""

import json

import safetensors.torch
import torch

from tests.llm import tiny

EVERY_LAYER = {"target_modules": "all-linear"}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": ({}, EVERY_LAYER | {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
    "qwen3": ({}, EVERY_LAYER | {"alpha_pattern": {"v_proj": 1}}),
    # A scaled embedding, capped logits and a sliding window.
    "gemma2": ({"sliding_window": 16, "query_pre_attn_scalar": 32, "pad_token_id": 0}, EVERY_LAYER),
    # Its projections are fused in the checkpoint.
    "phi3": ({"head_dim": ..., "pad_token_id": 0}, EVERY_LAYER),
    "granite": ({"head_dim": ..., "attention_multiplier": 0.1, "logits_scaling": 0.8}, EVERY_LAYER),
    # transformers fuses its experts as it loads them.
    "mixtral": (_EXPERTS, ATTENTION),
}


def write_family(folder, family, sharpen=True):
    config, lora = FAMILIES[family]
    base = tiny.write_base(folder / "base", family, **config)
    return base, tiny.write_adapter(base, folder / "adapter", sharpen=sharpen, **lora)


def quantise(base, out):
    """Writes the base with int8 weights in compressed-tensors' format.

    The base's own weights become the values that those stand for.
    """
    out.mkdir()
    tensors, packed = safetensors.torch.load_file(base / "model.safetensors"), {}
    for name, weight in tensors.items():
        packed[name] = weight.bfloat16()
        if name.endswith("_proj.weight"):
            scale = weight.abs().amax(1, keepdim=True) / 127
            packed |= {name: (weight / scale).round().to(torch.int8), f"{name}_scale": scale}
            tensors[name] = packed[name] * scale
    safetensors.torch.save_file(tensors, base / "model.safetensors", {"format": "pt"})
    safetensors.torch.save_file(packed, out / "model.safetensors", {"format": "pt"})
    integers = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": integers | {"strategy": "channel"},
        "input_activations": integers | {"strategy": "token", "dynamic": True},
    }
    settings = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }
    for path in base.glob("*.json"):
        (out / path.name).write_bytes(path.read_bytes())
    config = json.loads((base / "config.json").read_text())
    config |= {"dtype": "bfloat16", "quantization_config": settings}
    (out / "config.json").write_text(json.dumps(config))
    return out
