"""CLIP's text encoder, as Stable Diffusion conditions on it.

It takes no attention mask: the pipelines pass none, and the UNet reads the padding's states too.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_lora.api.model import Json
from triton_lora.api.recipe import EngineSettings
from triton_lora.builder.tasks.definition import IN_BLOCKS, Input, Shape, TaskDefinition
from triton_lora.builder.tasks.text import sequence_axis, token_ids

# Early configs give this wrong id. For them, transformers takes the highest id as the end.
_LEGACY_END_TOKEN = 2


def _inputs(config: Json, engine: EngineSettings) -> list[Input]:
    tokens = token_ids(config, sequence_axis(config, engine))
    end = config.get("eos_token_id", _LEGACY_END_TOKEN)

    def fill(random: "np.random.Generator", shape: Shape) -> NDArray[Any]:
        ids = tokens.fill(random, shape)
        ids[:, -1] = config["vocab_size"] - 1 if end == _LEGACY_END_TOKEN else end
        return ids

    return [replace(tokens, fill=fill)]


def _encode(model: Any, input_ids: Any, pooled: str) -> dict[str, Any]:
    outputs = model(input_ids, output_hidden_states=True)
    return {
        "last_hidden_state": outputs.last_hidden_state,
        "penultimate_hidden_state": outputs.hidden_states[-2],  # what SDXL conditions on
        pooled: outputs[pooled],
    }


TASK = TaskDefinition(
    model_class="transformers.CLIPTextModel",
    accepts=lambda config: config.get("model_type") == "clip_text_model",
    needs="a CLIP text encoder, such as a pipeline's text_encoder subfolder",
    inputs=_inputs,
    forward=lambda model, input_ids: _encode(model, input_ids, "pooler_output"),
    architectures=("CLIPTextModel",),
    peft_task_types=("FEATURE_EXTRACTION",),
    usual_modules=IN_BLOCKS,
    mixes_adapters=False,
)
# SDXL's second text encoder, whose `text_embeds` go into the UNet's input of that name.
WITH_PROJECTION = replace(
    TASK,
    model_class="transformers.CLIPTextModelWithProjection",
    forward=lambda model, input_ids: _encode(model, input_ids, "text_embeds"),
    architectures=("CLIPTextModelWithProjection",),
    parts=("text projection",),
    head="text projection",
)
