"""Reads what sentence-transformers runs after the transformer: Pooling, Dense and the like.

modules.json lists these modules. They come from the adapter, or else from the base.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from triton_lora.api.model import Json
from triton_lora.api.recipe import Activation, Pooling, SentenceLayer, SentenceModules
from triton_lora.errors import Refusal
from triton_lora.lora.extra_files.sentence_modules import MODULE_WEIGHTS, MODULES, module_folders
from triton_lora.lora.formats.files import open_weights, read_json
from triton_lora.lora.formats.tensors import Shape, StoredTensor
from triton_lora.lora.updates import WeightUpdate

# Where the exported torch model keeps the layers.
ATTRIBUTE = "sentence_head"

_MOST_MODULES = 32
_EMBEDDING = "sentence_embedding"
_LENGTH_SETTINGS = (
    ("sentence_bert_config.json", "max_seq_length"),
    ("tokenizer_config.json", "model_max_length"),
)
# A tokenizer without a limit saves 1e30.
_NO_LIMIT = 10**9
# In the order in which the library joins them.
_POOLING_FLAGS: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class _Entry(BaseModel):
    path: str = ""
    type: str

    @property
    def kind(self) -> str:
        """The class. Its place in the library's package has changed between releases."""
        is_own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_own else self.type


@dataclass(frozen=True)
class _Side:
    name: str
    folder: Path

    @property
    def corrupt(self) -> str:
        return "CorruptAdapter" if self.name == "adapter" else "CorruptBase"

    def entries(self) -> list[_Entry] | None:
        path = self.folder / MODULES
        if not path.is_file():
            return None
        module_folders(path, self.corrupt)  # refuses a path that leads out of the folder
        try:
            entries = TypeAdapter(list[_Entry]).validate_python(json.loads(path.read_bytes()))
        except ValueError as error:
            raise self.damaged(MODULES) from error
        if len(entries) > _MOST_MODULES:
            raise self.damaged(MODULES)
        return entries

    def damaged(self, file: str) -> Refusal:
        return Refusal(
            self.corrupt,
            f"The {self.name}'s {file} is not as sentence-transformers saves it. "
            "Save the model again.",
        )


@dataclass(frozen=True)
class SentenceModel:
    """The folders of a model that sentence-transformers would load as a chain of modules."""

    sides: list[_Side]
    """The adapter first."""
    listed_by: _Side
    entries: list[_Entry]
    """Those after the transformer."""

    def settings(self, file: str) -> tuple[_Side, Json]:
        for side in self.sides:
            if (side.folder / file).is_file():
                return side, read_json(side.folder / file, side.corrupt)
        return self.listed_by, {}

    def trained_weights(self) -> list[str]:
        """Returns the modules whose weights the adapter brings."""
        own = [side.folder for side in self.sides if side.name == "adapter"]
        return [e.path for e in self.entries if any(_weights_file(f / e.path) for f in own)]


def find_sentence_model(adapter: Path | None, base: Path) -> SentenceModel | None:
    """Returns the listed modules, or None if there are none. `base` needs only its JSON files."""
    sides = [*([_Side("adapter", adapter)] if adapter else []), _Side("base", base)]
    for side in sides:
        if (entries := side.entries()) is not None:
            # A cross-encoder's LogitScore only picks among the logits that the model gives.
            after = [entry for entry in entries[1:] if entry.kind not in ("Dropout", "LogitScore")]
            return SentenceModel(sides, side, after) if after else None
    return None


def read_modules(model: SentenceModel, width: int | None) -> tuple[SentenceModules, list[str]]:
    """Returns the modules and notes for the user. `width` is the size of a hidden state."""
    first, *rest = model.entries
    if first.kind != "Pooling":
        raise _unsupported(model, f"a {first.kind} module where Pooling is expected")
    side, pooling = _module_config(model, first)
    _, general = model.settings("config_sentence_transformers.json")
    prompts = general.get("prompts")
    prompts = prompts if isinstance(prompts, dict) else {}
    if pooling.get("include_prompt") is False:
        raise _unsupported(
            model, "a Pooling that leaves out the prompt, which token ids do not mark"
        )
    modes = pooling.get("pooling_mode") or [m for k, m in _POOLING_FLAGS.items() if pooling.get(k)]
    try:
        modules = SentenceModules.model_validate(
            {
                "pooling": [modes] if isinstance(modes, str) else modes or ["mean"],
                "layers": [_layer(model, entry) for entry in rest],
                "truncate_dim": general.get("truncate_dim"),
            }
        )
    except ValidationError as error:
        raise side.damaged(f"{first.path}/config.json") from error
    _require_widths(modules, rest, width and width * len(modules.pooling))

    notes = []
    if longest := _longest_text(model):
        notes.append(f"encode() cuts texts at {longest} tokens. Clients should do the same.")
    if prompt := prompts.get(str(general.get("default_prompt_name"))):
        notes.append(f"encode() puts {prompt!r:.200} before each text. Clients must do the same.")
    return modules, notes


def _longest_text(model: SentenceModel) -> int | None:
    """Returns the length at which encode() cuts texts. Version 6 saves it with the tokenizer."""
    for side in model.sides:
        for file, key in _LENGTH_SETTINGS:
            path = side.folder / file
            value = read_json(path, side.corrupt).get(key) if path.is_file() else None
            if isinstance(value, int) and value < _NO_LIMIT:
                return value
    return None


def _module_config(model: SentenceModel, entry: _Entry) -> tuple[_Side, Json]:
    side, config = model.settings(f"{entry.path}/config.json")
    if not config and entry.kind != "Normalize":
        raise _missing(model, entry, "config.json")
    if {config.get(f"module_{e}_name") or _EMBEDDING for e in ("input", "output")} != {_EMBEDDING}:
        raise _unsupported(model, f"a {entry.kind} module that does not work on {_EMBEDDING}")
    return side, config


def _layer(model: SentenceModel, entry: _Entry) -> SentenceLayer:
    if entry.kind not in ("Dense", "LayerNorm", "Normalize"):
        raise _unsupported(model, f"the module {entry.type}")
    side, config = _module_config(model, entry)
    if entry.kind == "Normalize":
        return SentenceLayer(kind="Normalize")
    fields: Json = {"inputs": config.get("dimension", 0), "outputs": config.get("dimension", 0)}
    if entry.kind == "Dense":
        function = str(config.get("activation_function", "torch.nn.Tanh"))
        activation = function.rpartition(".")[2]
        if not function.startswith("torch.") or activation not in get_args(Activation):
            raise _unsupported(model, f"a Dense module with the activation {function}")
        fields = {
            "inputs": config.get("in_features", 0),
            "outputs": config.get("out_features", 0),
            "bias": config.get("bias", True),
            "activation": activation,
            "residual": config.get("use_residual") or None,
        }
    if entry.path not in model.trained_weights():
        if not (model.sides[-1].folder / entry.path / "config.json").is_file():
            raise _missing(model, entry, MODULE_WEIGHTS[0])
        fields["base_folder"] = entry.path
    try:
        return SentenceLayer.model_validate({"kind": entry.kind, **fields})
    except ValidationError as error:
        raise side.damaged(f"{entry.path}/config.json") from error


def _require_widths(modules: SentenceModules, entries: list[_Entry], width: int | None) -> None:
    for layer, entry in zip(modules.layers, entries, strict=True):
        if layer.inputs and width and layer.inputs != width:
            raise Refusal(
                "AdapterMismatch",
                f"The module {entry.path} takes {layer.inputs} values, and is given {width}. "
                "Use the base that it was trained with.",
            )
        width = layer.outputs or width


def trained_updates(adapter: Path, modules: SentenceModules) -> list[WeightUpdate]:
    """Returns the weights of the adapter's own modules, named as in the exported model."""
    own = [
        (n, each) for n, each in enumerate(modules.layers) if each.inputs and not each.base_folder
    ]
    model = find_sentence_model(adapter, adapter) if own else None
    if model is None:
        return []
    updates = []
    for number, layer in own:
        folder = adapter / model.entries[number + 1].path
        for name, tensor in layer_weights(layer, folder, "CorruptAdapter").items():
            name = f"{ATTRIBUTE}.layers.{number}.{name}"
            updates.append(WeightUpdate(name, tensor.shape, None, replacement=tensor))
    return updates


def layer_weights(layer: SentenceLayer, folder: Path, reason: str) -> dict[str, StoredTensor]:
    """Returns the layer's tensors, or refuses with `reason` if the folder has any others."""
    file = _weights_file(folder)
    tensors = open_weights(file, reason).tensors if file else {}
    if {name: tensor.shape for name, tensor in tensors.items()} != _shapes(layer):
        raise Refusal(
            reason,
            f"The weights in {folder.name} are missing, or are not those that its config.json "
            "describes. Save the model again with sentence-transformers.",
        )
    for tensor in tensors.values():
        if not np.isfinite(tensor.read()).all():
            raise Refusal(
                reason,
                f"{tensor.name} in {folder.name} holds NaN or infinity, so training diverged. "
                "Use an earlier checkpoint.",
            )
    return tensors


def _shapes(layer: SentenceLayer) -> dict[str, Shape]:
    inputs, outputs = layer.inputs or 0, layer.outputs or 0
    if layer.kind == "LayerNorm":
        return {"norm.weight": (outputs,), "norm.bias": (outputs,)}
    shapes: dict[str, Shape] = {"linear.weight": (outputs, inputs)}
    if layer.bias:
        shapes["linear.bias"] = (outputs,)
    if layer.residual and inputs != outputs:
        shapes["residual.weight"] = (outputs, inputs)
    return shapes


def _weights_file(folder: Path) -> Path | None:
    return next((folder / name for name in MODULE_WEIGHTS if (folder / name).is_file()), None)


def _missing(model: SentenceModel, entry: _Entry, file: str) -> Refusal:
    return Refusal(
        model.listed_by.corrupt,
        f"The {model.listed_by.name}'s {MODULES} lists {entry.path}, and neither the adapter "
        f"nor the base has {entry.path}/{file}. Upload the whole folder that was saved.",
    )


def _unsupported(model: SentenceModel, what: str) -> Refusal:
    side = model.listed_by.name
    return Refusal(
        "UnsupportedAdapter" if side == "adapter" else "UnsupportedBase",
        f"The {side}'s {MODULES} has {what:.200}. Only Pooling, followed by Dense, LayerNorm "
        "and Normalize, can be served. Set the task to feature-extraction, and do the rest in the "
        "client.",
    )
