"""One row of logits per image. Clients resize and normalise as the base's processor does."""

from typing import Any

from triton_lora.api.model import Json
from triton_lora.api.recipe import EngineSettings
from triton_lora.builder.tasks.definition import Input, TaskDefinition

# Convolutional networks name no size in their config, and are trained on this one.
_IMAGENET_SIZE = 224


def _inputs(config: Json, engine: EngineSettings) -> list[Input]:
    size = config.get("image_size", _IMAGENET_SIZE)
    height, width = size if isinstance(size, list) else (size, size)
    return [Input("pixel_values", "FP32", (config["num_channels"], height, width))]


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
