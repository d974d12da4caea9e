"""One row of logits per image. Clients resize and normalise as the base's processor does."""

import re
from typing import Any

from triton_lora.api.model import Json
from triton_lora.api.recipe import EngineSettings
from triton_lora.builder.tasks.definition import Input, TaskDefinition
from triton_lora.lora.base.checkpoint import BaseIndex

# Convolutional networks name no size in their config, and are trained on this one.
_IMAGENET_SIZE = 224
_POSITIONS = re.compile(r"pos(ition)?_?(embed|bias|table)|relative_position|attention_biases")


def _inputs(config: Json, engine: EngineSettings) -> list[Input]:
    height, width = _size(config)
    return [Input("pixel_values", "FP32", (config["num_channels"], height, width))]


def _size(config: Json) -> tuple[int, int]:
    size = config.get("image_size", _IMAGENET_SIZE)
    height, width = size if isinstance(size, list) else (size, size)
    return config.get("processed_height") or height, config.get("processed_width") or width


def processed_size(base: BaseIndex, processor: Json) -> dict[str, int]:
    """Returns the processor's image size, if the model takes it and its config has another."""
    has_positions = any(_POSITIONS.search(name) for name in base.tensors)
    # DINOv2 stretches its positions: they are for 518 pixels, and its processor gives 224.
    if has_positions and not str(base.config.get("model_type")).startswith("dinov2"):
        return {}
    size = processor.get("crop_size" if processor.get("do_center_crop") else "size")
    if isinstance(size, dict):
        # With a crop_pct, the shortest edge is the side of a square.
        side = size.get("shortest_edge") if "crop_pct" in processor else None
        size = (size.get("height", side), size.get("width", side))
    height, width = size if isinstance(size, tuple) else (size, size)
    is_valid = all(isinstance(side, int) and 0 < side <= 8192 for side in (height, width))
    if not is_valid or (height, width) == _size(base.config):
        return {}
    return {"processed_height": height, "processed_width": width}


def _forward(model: Any, pixel_values: Any) -> dict[str, Any]:
    return {"logits": model(pixel_values.to(model.dtype)).logits}


TASK = TaskDefinition(
    model_class="transformers.AutoModelForImageClassification",
    accepts=lambda config: "num_channels" in config and "vocab_size" not in config,
    needs="a transformers vision model",
    inputs=_inputs,
    forward=_forward,
    architectures=("ForImageClassification",),
    parts=("pooler", "classifier"),
    head="classifier",
)
