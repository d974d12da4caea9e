"""The settings that training changed, as the config.json in an adapter's folder records them.

Long-context training stretches the positions, and the adapter's weights are right only with them.
"""

import re

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex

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
# The values of these keys when a config omits them. Any other key that only one config has is taken
# for a default that another release of transformers wrote out.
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
# transformers 4 has these next to rope_scaling. Version 5 moves them into rope_parameters.
_THETA = ("rope_theta", "rotary_emb_base", "global_rope_theta")
_LOCAL_THETA = ("rope_local_base_freq", "local_rope_theta")
_PARTIAL = ("partial_rotary_factor", "rotary_pct")
ROPE_KEYS = ("rope_parameters", "rope_scaling", *_THETA, *_LOCAL_THETA, *_PARTIAL)

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_OUTSIDE = ("rope_theta", "partial_rotary_factor")
_ORIGINAL = "original_max_position_embeddings"
_RENAMED_TYPES = {"mrope": "default", "su": "longrope"}
_DEFAULTS: Json = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 1.0}


def changed_settings(base: BaseIndex, trained: Json) -> Json:
    """Returns the keys to replace in the base's config so that it computes as `trained` does."""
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
    """Returns an engine's RoPE settings under transformers' names, without its position limit."""
    model = engine["pretrained_config"]
    return {
        "rope_theta": model.get("rotary_base"),
        "rope_scaling": model.get("rotary_scaling"),
        "max_position_embeddings": trained.get("max_position_embeddings"),
    }


def _changes(config: Json, trained: Json, base: BaseIndex) -> Json:
    # The adapter's tensors fit the base, so a config of another width is there only for its labels.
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


def rope_changes(base: Json, trained: Json) -> Json:
    """Returns the changes that give the base the RoPE settings of training, in its own spelling."""
    if trained.keys().isdisjoint(ROPE_KEYS):
        return {}
    old = _by_layer_type(base, {})
    new = _by_layer_type(trained, old)
    if all(
        _comparable(old.get(kind, old.get(_GLOBAL, {})), base)
        == _comparable(new.get(kind, new.get(_GLOBAL, {})), trained)
        for kind in old | new
    ):
        return {}
    main, local = new.get(_GLOBAL, {}), new.get(_LOCAL, {})
    scaling = {key: value for key, value in main.items() if key not in _OUTSIDE}
    wanted: Json = {
        "rope_parameters": main if list(new) == [_GLOBAL] else new,
        "rope_scaling": None if scaling == {"rope_type": "default"} else scaling,
        **dict.fromkeys(_THETA, main.get("rope_theta")),
        **dict.fromkeys(_LOCAL_THETA, local.get("rope_theta")),
        **dict.fromkeys(_PARTIAL, main.get("partial_rotary_factor")),
    }
    keys = {key for key in ROPE_KEYS if base.get(key) is not None}
    if "rope_parameters" not in keys:
        keys.add("rope_scaling")
        keys |= {names[0] for names in (_THETA, _LOCAL_THETA, _PARTIAL) if keys.isdisjoint(names)}
    return {
        key: wanted[key]
        for key in ROPE_KEYS
        if key in keys
        and wanted[key] != base.get(key)
        and (wanted[key] is not None or key == "rope_scaling")
    }


def _by_layer_type(config: Json, unstated: dict[str, Json]) -> dict[str, Json]:
    """Returns the RoPE settings by layer type. A single set counts as the global layers'."""
    stated = config.get("rope_parameters")
    stated = stated if isinstance(stated, dict) else {}
    by_type = {kind: each for kind, each in stated.items() if isinstance(each, dict)}
    by_type = by_type or {_GLOBAL: stated}
    if not stated and "rope_scaling" not in config:
        by_type[_GLOBAL] = {k: v for k, v in unstated.get(_GLOBAL, {}).items() if k not in _OUTSIDE}
    if isinstance(scaling := config.get("rope_scaling"), dict):
        by_type[_GLOBAL] = _outside_scaling(by_type.get(_GLOBAL, {})) | scaling
    if _first(config, _LOCAL_THETA):
        by_type.setdefault(_LOCAL, {})
    result = {}
    for kind, inner in by_type.items():
        outer = {
            "rope_theta": _first(config, _LOCAL_THETA if kind == _LOCAL else _THETA),
            "partial_rotary_factor": _first(config, _PARTIAL),
        }
        settings = _outside_scaling(unstated.get(kind, {})) | _given(outer) | _given(inner)
        older_name = settings.pop("type", "default")
        name = str(settings.get("rope_type", older_name))
        result[kind] = settings | {"rope_type": _RENAMED_TYPES.get(name, name)}
    return result


def _comparable(settings: Json, config: Json) -> Json:
    """Adds the defaults that transformers fills in when it loads a config."""
    original = config.get(_ORIGINAL, config.get("max_position_embeddings"))
    has_original = settings.get("rope_type") in ("yarn", "longrope", "llama3")
    return _DEFAULTS | ({_ORIGINAL: original} if has_original else {}) | settings


def _outside_scaling(settings: Json) -> Json:
    return {k: settings[k] for k in _OUTSIDE if k in settings}


def _given(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if value is not None}


def _first(config: Json, keys: tuple[str, ...]) -> object:
    return next((config[key] for key in keys if config.get(key) is not None), None)
