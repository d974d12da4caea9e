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
    "gemma2": (
        {
            "sliding_window": 16,
            "query_pre_attn_scalar": 32,
            "pad_token_id": 0,
            "tie_word_embeddings": True,
        },
        EVERY_LAYER,
    ),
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


_GROUP = 32
_INTEGERS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
QUANTISATIONS = {
    "gptq": {"bits": 4, "group_size": _GROUP, "sym": True, "desc_act": False},
    "awq": {"bits": 4, "group_size": _GROUP, "zero_point": True, "version": "gemm"},
    "compressed-tensors": {
        "format": "pack-quantized",
        "config_groups": {
            "all": {"targets": ["Linear"], "weights": _INTEGERS | {"group_size": _GROUP}}
        },
        "ignore": ["lm_head"],
    },
}


def quantise(base, out, method="gptq"):
    """Writes the base in 4 bits. Its own weights become the values that those stand for."""
    out.mkdir()
    tensors, packed = safetensors.torch.load_file(base / "model.safetensors"), {}
    for name, weight in tensors.items():
        if not name.endswith("_proj.weight"):
            packed[name] = weight.bfloat16()
            continue
        groups = weight.reshape(len(weight), -1, _GROUP)
        scales = (groups.abs().amax(2) / 7).bfloat16()
        steps = (groups / scales[..., None]).round()
        tensors[name] = (steps * scales[..., None]).reshape(weight.shape)
        parts = _as_stored(method, steps.reshape(weight.shape).long() + 8, scales)
        packed |= {name.removesuffix("weight") + n: e.contiguous() for n, e in parts.items()}
    safetensors.torch.save_file(tensors, base / "model.safetensors", {"format": "pt"})
    safetensors.torch.save_file(packed, out / "model.safetensors", {"format": "pt"})
    for path in base.glob("*.json"):
        (out / path.name).write_bytes(path.read_bytes())
    settings = {"quant_method": method, **QUANTISATIONS[method]}
    config = json.loads((base / "config.json").read_text())
    config |= {"dtype": "bfloat16", "quantization_config": settings}
    (out / "config.json").write_text(json.dumps(config))
    return out


def _as_stored(method, values, scales):
    def words(nibbles, order=range(8)):
        eights = nibbles.reshape(len(nibbles), -1, 8)[..., list(order)]
        return (eights << 4 * torch.arange(8)).sum(2).to(torch.int32)

    if method == "compressed-tensors":
        shape = torch.tensor(values.shape)
        return {"weight_packed": words(values), "weight_scale": scales, "weight_shape": shape}
    zeros = torch.full(scales.T.shape, 8)
    if method == "awq":
        weight = words(values.T, (0, 2, 4, 6, 1, 3, 5, 7))
        return {"qweight": weight, "qzeros": words(zeros), "scales": scales.T}
    return {"qweight": words(values).T, "qzeros": words(zeros - 1), "scales": scales.T}
