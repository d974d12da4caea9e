"""Rewrites an adapter of any layout as the one kind of PEFT folder that every vLLM reads alike.

The scale is folded into B, alpha equals the rank, and all modules have that rank.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from triton_lora.api.recipe import EngineSettings, Precision
from triton_lora.backends.vllm.architecture import Architecture, last_part
from triton_lora.builder.detection import is_idle
from triton_lora.builder.factors.limits import low_rank_of, needs_merging, require_same_config
from triton_lora.errors import Refusal
from triton_lora.lora.formats.dtypes import DTYPE_NAMES, Floats
from triton_lora.lora.names import NameResolver
from triton_lora.lora.plan import MergePlan

Factors = Mapping[str, tuple[Floats, Floats]]
"""A [rank, in] and the scaled B [out, rank], by the module's name."""


def read_factors(plan: MergePlan, architecture: Architecture, engine: EngineSettings) -> Factors:
    """Refuses all that the engine could not apply. vLLM would skip some of it with a warning."""
    require_same_config(plan)
    layers, enabled = architecture.linear_layers, architecture.lora_modules(engine)
    resolver = NameResolver((f"{name}.weight" for name in layers), architecture.index.config)
    factors = {}
    for update in (each for each in plan.updates if not is_idle(each)):
        if update.replacement:
            raise needs_merging(f"The adapter replaces {update.name}")
        delta, weight = low_rank_of(update, engine), resolver.resolve(update.name)
        if delta is None or weight is None:
            raise needs_merging(
                f"The adapter changes {update.name}, which is no layer's projection"
            )
        if last_part(module := weight.removesuffix(".weight")) not in enabled:
            raise needs_merging(
                f"The adapter changes {module}, which the engine does not take",
                f"Add {last_part(module)} to the BaseModel's engine.lora.targetModules",
            )
        left, right = delta.factors(update.scale)
        factors[module] = (left.T, right.T) if delta.transposed else (right, left)
    return factors


def zero_factors(architecture: Architecture, engine: EngineSettings) -> Factors:
    """Returns an adapter that changes nothing, for requests to the bare base."""
    enabled = architecture.lora_modules(engine)
    layers = architecture.linear_layers.items()
    name, (outputs, inputs) = next(each for each in layers if last_part(each[0]) in enabled)
    return {name: (np.zeros((1, inputs), np.float32), np.zeros((outputs, 1), np.float32))}


def write_adapter(factors: Factors, precision: Precision, out: Path) -> None:
    rank, tensors = max(len(down) for down, _ in factors.values()), {}
    for module, (down, up) in factors.items():
        missing = (0, rank - len(down))
        pair = {"A": np.pad(down, (missing, (0, 0))), "B": np.pad(up, ((0, 0), missing))}
        for side, values in pair.items():
            tensor = torch.tensor(values).to(getattr(torch, DTYPE_NAMES[precision])).contiguous()
            if not tensor.isfinite().all():
                raise Refusal(
                    "NonFiniteWeights",
                    f"The factors of {module} are too large for {precision}. Lower the scale, or "
                    "set engine.precision to bf16.",
                )
            tensors[f"base_model.model.{module}.lora_{side}.weight"] = tensor
    out.mkdir()
    (out / "adapter_model.safetensors").write_bytes(safetensors.torch.save(tensors))
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted(factors)}
    (out / "adapter_config.json").write_text(json.dumps(config, indent=1))
