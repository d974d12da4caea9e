"""Loads a base into torch for its export, without running any code that came with it."""

import json
import logging
import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from triton_lora.api.recipe import Fit, Precision, SentenceLayer, SentenceModules
from triton_lora.builder.sentences import ATTRIBUTE, layer_weights
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.text import (
    SEGMENTS_ATTRIBUTE,
    Segments,
    learn_segments,
    pool,
    unit_length,
)
from triton_lora.lora.base.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_TORCH_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    placeholders: frozenset[str]
    """Weights that the checkpoint lacks, or has in another shape than the adapter needs."""
    tokenizer: Any
    """None where the base has none that loads."""
    segments: Segments | None


def load_model(base: Checkpoint, fit: Fit, precision: Precision, with_pairs: bool) -> LoadedModel:
    library_name, class_name = task_definition(fit.task).model_class.split(".")
    library = import_module(library_name)
    library.utils.logging.set_verbosity_error()
    library.utils.logging.disable_progress_bar()
    loader = getattr(library, class_name)
    options = {"variant": _variant(base), "local_files_only": True, "output_loading_info": True}
    torch.manual_seed(0)  # so that placeholders, and with them the export, can be reproduced
    if library_name == "diffusers":
        # The task has accepted this class by its name.
        loader = getattr(library, base.config["_class_name"])
        model, report = loader.from_pretrained(
            base.folder, torch_dtype=_TORCH_TYPES[precision], **options
        )
    else:
        model, report = loader.from_pretrained(
            base.folder,
            config=_transformers_config(library, base, fit),
            dtype=_TORCH_TYPES[precision],
            # Plain operators. It also overrides a config that names a kernel, which is code.
            attn_implementation="eager",
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
            weights_only=True,
            **options,
        )
    _untie(model)
    mismatched = (name for name, *_ in report["mismatched_keys"])
    placeholders = {*report["missing_keys"], *mismatched}
    if fit.sentence:
        placeholders |= _attach_modules(model, fit.sentence, base.folder)
    is_text = getattr(model, "main_input_name", None) == "input_ids"
    tokenizer = _load_tokenizer(library, base.folder) if is_text else None
    rule = learn_segments(model, tokenizer) if is_text and with_pairs else None
    setattr(model, SEGMENTS_ATTRIBUTE, rule)
    return LoadedModel(model.eval(), frozenset(placeholders), tokenizer, rule)


def _load_tokenizer(library: Any, folder: Path) -> Any:
    try:
        tokenizer = library.AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        tokenizer("a", "b")
    except Exception as error:  # of any type. Clients tokenize, so a base needs no tokenizer
        log.info("The base has no tokenizer that loads: %.300s", error)
        return None
    # Without files, transformers makes up a tokenizer of nothing but special tokens.
    has_files = any((folder / name).is_file() for name in tokenizer.vocab_files_names.values())
    return tokenizer if has_files or (folder / "tokenizer.json").is_file() else None


def _transformers_config(library: Any, base: Checkpoint, fit: Fit) -> Any:
    # From a file, since a config class rewrites older keys, such as rope_scaling, as it reads.
    with TemporaryDirectory() as folder:
        changed = base.config | json.loads(fit.settings or "{}")
        Path(folder, "config.json").write_text(json.dumps(changed))
        config = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for key, number in fit.graph.items():
        setattr(config, key, number)
    if hasattr(config, "use_cache"):
        config.use_cache = False
    return config


def _variant(base: Checkpoint) -> str | None:
    file = next(iter(base.tensors.values())).path
    match = re.search(r"\.(fp32|fp16|bf16)\b", file.name)
    return match[1] if match else None


def _untie(model: Any) -> None:
    """Gives each side of a tied pair its own weight, since an adapter may change only one."""
    seen = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if id(parameter) in seen:
                setattr(module, name, torch.nn.Parameter(parameter.detach().clone()))
            seen.add(id(parameter))


class _Layer(torch.nn.Module):  # type: ignore[misc]
    """A sentence-transformers module in fp32, with its weights named as in its own file."""

    def __init__(self, layer: SentenceLayer) -> None:
        super().__init__()
        self.layer = layer
        if layer.kind == "LayerNorm":
            self.norm = torch.nn.LayerNorm(layer.inputs)
        elif layer.kind == "Dense":
            self.linear = torch.nn.Linear(layer.inputs, layer.outputs, bias=bool(layer.bias))
            self.activation = getattr(torch.nn, layer.activation or "Identity")()
            self.residual = torch.nn.Identity()
            if layer.residual and layer.inputs != layer.outputs:
                self.residual = torch.nn.Linear(layer.inputs, layer.outputs, bias=False)

    def forward(self, vectors: Any) -> Any:
        if self.layer.kind == "Normalize":
            return unit_length(vectors)
        if self.layer.kind == "LayerNorm":
            return self.norm(vectors)
        result = self.activation(self.linear(vectors))
        return result + self.residual(vectors) if self.layer.residual else result


class _Head(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, modules: SentenceModules) -> None:
        super().__init__()
        self.pooling, self.width = modules.pooling, modules.truncate_dim
        self.layers = torch.nn.Sequential(*map(_Layer, modules.layers))

    def forward(self, hidden: Any, mask: Any) -> Any:
        pooled = torch.cat([pool(mode, hidden, mask) for mode in self.pooling], dim=1)
        return self.layers(pooled)[:, : self.width]


def _attach_modules(model: Any, modules: SentenceModules, base: Path) -> set[str]:
    """Adds the modules to the model. Returns the weights that the adapter has to fill in."""
    head, placeholders = _Head(modules), set()
    for number, (layer, module) in enumerate(zip(modules.layers, head.layers, strict=True)):
        if layer.base_folder:
            tensors = layer_weights(layer, base / layer.base_folder, "CorruptBase")
            module.load_state_dict({n: torch.from_numpy(t.read()) for n, t in tensors.items()})
        else:
            placeholders |= {f"{ATTRIBUTE}.layers.{number}.{n}" for n in module.state_dict()}
    setattr(model, ATTRIBUTE, head)
    return placeholders
