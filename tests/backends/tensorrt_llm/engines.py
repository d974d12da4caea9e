"""Folders that look like trtllm-build's output. Their engines hold nothing that could run."""

import json

ALL_MODULES = ["attn_q", "attn_k", "attn_v", "attn_dense", "mlp_h_to_4h", "mlp_4h_to_h", "mlp_gate"]
MISSING = object()


def engine_config(model, **changes):
    """For a Hugging Face config. Each change names a key at any depth."""
    sizes = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "vocab_size")
    config = {
        "version": "1.2.1",
        "pretrained_config": {
            **{name: model[name] for name in (*sizes, "hidden_size", "intermediate_size")},
            "architecture": model["architectures"][0],
            "head_size": model["head_dim"],
            "dtype": "bfloat16",
            "logits_dtype": "float32",
            "mapping": {"tp_size": 1, "pp_size": 1},
            "quantization": {"quant_algo": None, "kv_cache_quant_algo": None},
            "moe": {"num_experts": 0},
        },
        "build_config": {
            "max_batch_size": 4,
            "max_input_len": 20,
            "max_seq_len": 128,
            "max_num_tokens": 96,
            "kv_cache_type": "PAGED",
            "lora_config": {"max_lora_rank": 8, "lora_target_modules": ALL_MODULES},
            "plugin_config": {
                "gpt_attention_plugin": "auto",
                "remove_input_padding": True,
                "paged_kv_cache": True,
                "tokens_per_block": 32,
                "context_fmha": True,
                "use_paged_context_fmha": True,
                "lora_plugin": "auto",
                "use_fused_mlp": True,
            },
        },
    }

    def changed(section):
        values = {key: changes.pop(key, value) for key, value in section.items()}
        kept = {key: value for key, value in values.items() if value is not MISSING}
        return {
            k: changed(value) if isinstance(value, dict) else value for k, value in kept.items()
        }

    config = changed(config)
    assert not changes
    return config


def write_engine(base, folder, ranks=1, **changes):
    config = engine_config(json.loads((base / "config.json").read_text()), **changes)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    for rank in range(ranks):
        (folder / f"rank{rank}.engine").write_text(f"not an engine: {rank}")
    return folder
