"""The settings that training changed, as a config.json beside the adapter records them.

Long-context training stretches the positions, and the adapter's weights are right only with them.
"""

import re

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.beside.rope_settings import ROPE_KEYS, rope_changes

_POSITIONS = ("max_position_embeddings", "n_positions")
_POSITION_TABLE = re.compile(r"(position_embeddings?|wpe|embed_positions)\.weight$")
# These follow from the tensors, or matter only to training, loading or sampling.
_INERT = re.compile(
    r"_.*|.*(_token_ids?|_token_index|_version|dtype|drop|drop_path_rate|_loss_coef|_range)"
    r"|.*(dropout|label|checkpointing|quantization|_impl|flash_att|unsloth|_penalty|_spec_).*"
    r"|(output|return|init|mask_time|mask_feature)_.*|use_cache|architectures|model_type|auto_map"
    r"|vocab_size|tie_word_embeddings|problem_type|finetuning_task|task_specific_params"
    r"|name_or_path|tokenizer_class|pretraining_tp|reference_compile|torchscript|use_bfloat16"
    r"|(max|min)_length|do_sample|num_beams|temperature|top_[kp]|early_stopping|.*_ngram_size"
    r"|.*suppress_tokens|forced_decoder_ids|prefix|sentence_transformers"
)
_WIDTHS = ("hidden_size", "d_model", "n_embd", "dim")
# The weights have these sizes, so a config that differs in one is another model's.
_SIZES = re.compile(
    r"(intermediate|embedding)_size|num_(hidden_layers|attention_heads|key_value_heads)"
    r"|head_dim|n_(layers?|heads?|inner)|d_(ff|kv)|hidden_dim|num_(layers|heads)"
    r"|(en|de)coder_(layers|attention_heads|ffn_dim)|type_vocab_size|num(_local)?_experts"
)
# What a config means by leaving these out. Any other key that only one side has is taken for a
# default that another release of transformers wrote down.
_UNSTATED: Json = {
    "is_causal": True,
    "is_decoder": False,
    "use_bidirectional_attention": False,
    "use_sliding_window": False,
    "sliding_window": None,
    "position_embedding_type": "absolute",
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
_WINDOW = ("sliding_window", "max_window_layers")


def changed_settings(base: BaseIndex, trained: Json) -> Json:
    """The base's config with these keys replaced computes as `trained` does."""
    if "model_type" not in base.config:
        return {}
    if base.engine:
        return rope_changes(_rope_of_engine(base.engine, trained), trained)
    text = base.text_config
    if text is not base.config and "text_config" not in trained:
        # A config of the language model alone, or one from before transformers nested it.
        changes = _changes(text, trained, base)
        return {"text_config": text | changes} if changes else {}
    return _changes(base.config, trained, base)


def _rope_of_engine(engine: Json, trained: Json) -> Json:
    """In transformers' words. An engine has its own limit on positions."""
    model = engine["pretrained_config"]
    return {
        "rope_theta": model.get("rotary_base"),
        "rope_scaling": model.get("rotary_scaling"),
        "max_position_embeddings": trained.get("max_position_embeddings"),
    }


def _changes(config: Json, trained: Json, base: BaseIndex) -> Json:
    # The adapter's tensors fit the base, so a config of another width only carries labels.
    if any(trained.get(key, config[key]) != config[key] for key in _WIDTHS if key in config):
        return {}
    stated = _UNSTATED | config
    keys = [key for key in trained if key in stated and key not in ROPE_KEYS]
    if trained.get("model_type") != config.get("model_type"):
        # A trainer's own file, or another family's, may mean something else by the same name.
        keys = [key for key in keys if key in _POSITIONS]
    if not trained.get("use_sliding_window", True) and not stated["use_sliding_window"]:
        keys = [key for key in keys if key not in _WINDOW]
    changes = rope_changes(config, trained)
    for key in keys:
        old, new = stated[key], trained[key]
        if old == new or _INERT.fullmatch(key) or (new is None and key not in config):
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            if nested := _changes(old, new, base):
                changes[key] = old | nested
        elif _SIZES.fullmatch(key) or (key in _POSITIONS and _has_table(base, old)):
            if old is not None and new is not None:
                raise Refusal(
                    "AdapterMismatch",
                    f"The config.json beside the adapter has {key}: {new!r:.40}, and the base has "
                    f"{old!r:.40}. Use the base that the adapter was trained on.",
                )
        else:
            changes[key] = new
    return changes


def _has_table(base: BaseIndex, positions: object) -> bool:
    """Whether each position has learnt weights. BART and OPT keep two more rows than positions."""
    return isinstance(positions, int) and any(
        _POSITION_TABLE.search(name) and tensor.shape[:1] in ((positions,), (positions + 2,))
        for name, tensor in base.tensors.items()
    )
