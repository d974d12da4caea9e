"""Compares rotary position settings across the spellings of transformers 4 and 5."""

from triton_lora.api.model import Json

# transformers 4 has these beside rope_scaling. Version 5 moves them into rope_parameters.
_THETA = ("rope_theta", "rotary_emb_base", "global_rope_theta")
_LOCAL_THETA = ("rope_local_base_freq", "local_rope_theta")
_PARTIAL = ("partial_rotary_factor", "rotary_pct")
ROPE_KEYS = ("rope_parameters", "rope_scaling", *_THETA, *_LOCAL_THETA, *_PARTIAL)

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_OUTSIDE = ("rope_theta", "partial_rotary_factor")
_ORIGINAL = "original_max_position_embeddings"
_RENAMED_TYPES = {"mrope": "default", "su": "longrope"}
_DEFAULTS: Json = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 1.0}


def rope_changes(base: Json, trained: Json) -> Json:
    """What to set in the base's config, in its own spelling, so that it rotates as in training."""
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
    """Most models have one set of settings, which counts as that of the global layers."""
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
    """With what transformers fills in when it loads a config."""
    original = config.get(_ORIGINAL, config.get("max_position_embeddings"))
    has_original = settings.get("rope_type") in ("yarn", "longrope", "llama3")
    return _DEFAULTS | ({_ORIGINAL: original} if has_original else {}) | settings


def _outside_scaling(settings: Json) -> Json:
    return {k: settings[k] for k in _OUTSIDE if k in settings}


def _given(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if value is not None}


def _first(config: Json, keys: tuple[str, ...]) -> object:
    return next((config[key] for key in keys if config.get(key) is not None), None)
