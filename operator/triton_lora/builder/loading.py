"""Loads a base into torch for its export, without running any code that came with it."""

import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from triton_lora.adapters.checkpoint import Checkpoint
from triton_lora.api.recipe import Fit, Precision
from triton_lora.builder.tasks import task_definition

_TORCH_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    placeholders: frozenset[str]
    """Weights that the checkpoint lacks, or has in another shape than the adapter needs."""


def load_model(base: Checkpoint, fit: Fit, precision: Precision) -> LoadedModel:
    library_name, class_name = task_definition(fit.task).model_class.split(".")
    library = import_module(library_name)
    library.utils.logging.set_verbosity_error()
    library.utils.logging.disable_progress_bar()
    loader = getattr(library, class_name)
    options = {"variant": _variant(base), "local_files_only": True, "output_loading_info": True}
    torch.manual_seed(0)  # so that placeholders, and with them the export, can be reproduced
    if library_name == "diffusers":
        model, report = loader.from_pretrained(
            base.folder, torch_dtype=_TORCH_TYPES[precision], **options
        )
    else:
        model, report = loader.from_pretrained(
            base.folder,
            config=_transformers_config(library, base.folder, fit),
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
    return LoadedModel(model.eval(), frozenset({*report["missing_keys"], *mismatched}))


def _transformers_config(library: Any, folder: Path, fit: Fit) -> Any:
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
