"""Finds the weights in what a training loop saved, and leaves no learnt tensor behind."""

import re
from typing import Any, TypeVar

from triton_lora.lora.formats.tensors import DamagedFileError

T = TypeVar("T")

_WHOLE = re.compile(r"(model|module|lora|network|adapter|weights)?_?(state_dict)?")
_COMPONENT = re.compile(
    r"(unet|transformer|text_encoder(?:_[23])?)(_lora)?(_state_dict|_layers|_weights)?"
)
_TRAINING_STATE = re.compile(r"optim|^opt$|sched|rng|loss|metric|callbacks|loops|epoch")
# Layers have these in their names too: a decoder's `score` head, `timestep_proj`, `upscaler`.
_STATE_OR_LAYER = re.compile(r"score|step|scaler|random")
_OPTIMIZER = {"state", "param_groups"}
_PARAMETER = re.compile(r"(^|\.)(weight|bias)$")


def weights_in(saved: Any, tensor: type[T]) -> dict[str, T]:
    # cloneofsimo's trainer saves a list: up, then down, of each module in turn.
    is_list = isinstance(saved, list) and all(isinstance(each, tensor) for each in saved)
    if is_list and saved and len(saved) % 2 == 0:
        return {f"{n // 2}:{'down' if n % 2 else 'up'}": each for n, each in enumerate(saved)}
    if not isinstance(saved, dict):
        raise DamagedFileError("holds no state dict")
    if saved.keys() == _OPTIMIZER:
        return {}
    if not any(isinstance(value, dict) and value for value in saved.values()):
        return _plain(saved, tensor)
    parts: dict[str, dict[str, T]] = {}
    for name, value in saved.items():
        if _is_training_state(str(name), value, tensor) or not _holds(value, tensor):
            continue
        component = _COMPONENT.fullmatch(str(name))
        prefix = f"{component[1]}." if component else ""
        known = component or _WHOLE.fullmatch(str(name))
        if not (known and isinstance(value, dict)) or prefix in parts:
            raise DamagedFileError(
                f"has tensors under {name!r}, which are of no known part. It must hold one "
                "state dict, or one for each component"
            )
        parts[prefix] = _plain(value, tensor)
    return {
        name if name.startswith((prefix, "lora_")) else prefix + name: value
        for prefix, part in parts.items()
        for name, value in part.items()
    }


def _is_training_state(name: str, value: Any, tensor: type) -> bool:
    if _TRAINING_STATE.search(name):
        return True
    # A score is a number, and the head of that name is a matrix.
    if name == "score" and len(getattr(value, "shape", ())) == 2:
        return False
    entries = value.items() if isinstance(value, dict) else [(name, value)]
    is_layer = any(_PARAMETER.search(str(k)) and isinstance(v, tensor) for k, v in entries)
    return bool(_STATE_OR_LAYER.search(name)) and not is_layer


def _plain(saved: dict[Any, Any], tensor: type[T]) -> dict[str, T]:
    # Megatron's layers each save an entry for Transformer Engine, which is empty in an adapter.
    saved = {k: v for k, v in saved.items() if v is not None or not str(k).endswith("_extra_state")}
    for name, value in saved.items():
        if not isinstance(name, str) or not isinstance(value, tensor):
            raise DamagedFileError(f"is not a plain state dict: {name!r} is not a tensor")
    return dict(saved)


def _holds(value: Any, tensor: type) -> bool:
    # A pickle's containers can hold themselves.
    waiting, seen = [value], set()
    while waiting:
        each = waiting.pop()
        if isinstance(each, tensor):
            return True
        if isinstance(each, dict | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            waiting += each.values() if isinstance(each, dict) else each
    return False
