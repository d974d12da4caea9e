"""Tiny random models, and the measure of a merge against the unmerged forward pass."""

import copy

import peft
import torch
import transformers

from triton_lora.api.recipe import MergeOptions
from triton_lora.lora.merge import prepare_merge

VOCABULARY = 50
# The error of a merge as a share of the adapter's effect. Float32 rounding stays far below it.
TOLERANCE = 1e-3

_LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {**_LAYERS, "vocab_size": VOCABULARY, "intermediate_size": 24}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_TEXT, **_TOKENS, "num_key_value_heads": 1, "head_dim": 8}
_VISION = {**_LAYERS, "intermediate_size": 24, "image_size": 16, "patch_size": 4}
_SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 16, "decoder_start_token_id": 0}
_EXPERTS = {**_DECODER, "num_local_experts": 3, "num_experts_per_tok": 2}
_XLM = {"vocab_size": VOCABULARY, "emb_dim": 16, "n_layers": 1, "n_heads": 2}
CONFIGS = {
    "albert": {**_TEXT, "embedding_size": 8},
    "bart": {
        **_SEQ2SEQ,
        **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
    },
    "beit": _VISION,
    "bert": _TEXT,
    "biogpt": {**_TEXT, **_TOKENS},
    "bloom": {"vocab_size": VOCABULARY, "hidden_size": 16},
    "clip": {"text_config": {**_TEXT, **_TOKENS}, "vision_config": _VISION},
    "clip_text_model": {**_TEXT, **_TOKENS, "projection_dim": 16},
    "clip_vision_model": _VISION,
    "deit": _VISION,
    "dinov2": _VISION,
    "distilbert": {**_LAYERS, "vocab_size": VOCABULARY, "hidden_dim": 24},
    "eurobert": {**_DECODER, "mask_token_id": 3},
    "flaubert": _XLM,
    "fnet": _TEXT,
    "funnel": {
        "vocab_size": VOCABULARY,
        "block_sizes": [1, 1],
        "d_model": 16,
        "n_head": 2,
        "d_head": 8,
        "d_inner": 24,
    },
    "gemma2": _DECODER,
    "gemma3": {"text_config": _DECODER, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "gemma3_text": _DECODER,
    "gemma4_text": {
        **_DECODER,
        "global_head_dim": 8,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 6,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gpt2": {**_LAYERS, **_TOKENS, "vocab_size": VOCABULARY},
    "gpt_neo": {**_TEXT, **_TOKENS, "attention_types": [[["global"], 2]]},
    "gpt_neox": {**_TEXT, **_TOKENS},
    "gpt_oss": {**_EXPERTS, "intermediate_size": 16},
    "granitemoe": _EXPERTS,
    "llama": _DECODER,
    "llama4_text": {**_EXPERTS, "intermediate_size_mlp": 24},
    "llava": {
        "text_config": {**_DECODER, "model_type": "llama"},
        "vision_config": {**_VISION, "model_type": "clip_vision_model"},
    },
    "luke": {**_TEXT, "entity_vocab_size": 4, "entity_emb_size": 8},
    "mistral": _DECODER,
    "mixtral": _EXPERTS,
    "mobilebert": {**_TEXT, "embedding_size": 8, "intra_bottleneck_size": 8},
    "modernbert": {**_TEXT, **_TOKENS, "cls_token_id": 1, "sep_token_id": 2},
    "nemotron": _DECODER,
    "opt": {**_LAYERS, "vocab_size": VOCABULARY, "ffn_dim": 24, "word_embed_proj_dim": 16},
    "perceiver": {
        "vocab_size": VOCABULARY,
        "num_latents": 4,
        "d_latents": 16,
        "d_model": 16,
        "num_self_attends_per_block": 1,
        "max_position_embeddings": 64,
    },
    "phi3": _DECODER,
    "qwen2": _DECODER,
    "qwen2_moe": {
        **_DECODER,
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    },
    "qwen3": _DECODER,
    "qwen3_moe": {**_EXPERTS, "moe_intermediate_size": 12},
    "rembert": {**_TEXT, **_TOKENS},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "roberta": _TEXT,
    "segformer": {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4},
    "siglip_vision_model": _VISION,
    "swin": {
        "image_size": 16,
        "embed_dim": 8,
        "depths": [1, 1],
        "num_heads": [1, 2],
        "window_size": 2,
    },
    "t5": {**_SEQ2SEQ, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2},
    "t5gemma": {"encoder": _DECODER, "decoder": _DECODER, "vocab_size": VOCABULARY},
    "vit": _VISION,
    "xlm": _XLM,
    "xlnet": {"vocab_size": VOCABULARY, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 24},
}


def tiny(class_name, **settings):
    model_class = getattr(transformers, class_name)
    config_class = model_class.config_class
    torch.manual_seed(0)
    config = config_class(**copy.deepcopy(CONFIGS[config_class.model_type]) | settings)
    model = model_class(config).eval()
    # Fresh biases are all zero and fresh norms all one, which would hide a mix-up between them.
    shake(model.parameters())
    return model


def shake(parameters, by=0.1):
    """Stands in for training."""
    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(torch.randn_like(parameter) * by)


def train(model, **settings):
    """A copy of the model under a PEFT adapter whose every trainable tensor has moved."""
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 7} | settings)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    shake(parameter for parameter in adapted.parameters() if parameter.requires_grad)
    return adapted


@torch.no_grad()
def answer(model):
    generator = torch.Generator().manual_seed(1)
    if isinstance(model, peft.PeftModel):
        model = model.get_base_model()
    if hasattr(model, "conv_in"):
        sample = torch.randn(1, 4, 8, 8, generator=generator)
        text = torch.randn(1, 3, model.config.cross_attention_dim, generator=generator)
        extra = {"text_embeds": text[:, 0, :8], "time_ids": torch.ones(1, 6)}
        return model(sample, 10, text, added_cond_kwargs=extra)[0]
    if model.main_input_name == "pixel_values":
        return model(torch.randn(2, 3, 16, 16, generator=generator))[0].float()
    inputs = {"input_ids": torch.arange(3, VOCABULARY)[None]}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return model(**inputs)[0].float()


def merge(folder, adapter="adapter", **options):
    """Merges `folder`'s adapter and base into its `out`."""
    prepared = prepare_merge(folder / "base", folder / adapter, MergeOptions(**options))
    prepared.write(folder / "out")
    return prepared


def load(model_class, folder):
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model.float().eval()


def error_of(merged, reference, base):
    """0 is right, and 1 is as wrong as leaving the adapter out."""
    effect = (reference - base).norm()
    assert effect > 1e-3 * base.norm()
    return float((merged - reference).norm() / effect)


def merge_error(folder, model, adapted, adapter="adapter", **options):
    merge(folder, adapter, **options)
    return error_of(answer(load(type(model), folder / "out")), answer(adapted), answer(model))


def overridden(command, *options):
    """Some options may not be repeated, so each of `options` replaces the command's own."""
    kept = list(command)
    for flag in set(options) & {each for each in command if each.startswith("--")}:
        del kept[(at := kept.index(flag)) : at + 2]
    return [*kept, *options]
