"""Unit vectors for whole texts.

A checkpoint does not say how it is meant to be pooled, and a wrong guess would go unnoticed.
So all three usual poolings are outputs, and a client asks for the one that its model uses.
"""

from typing import Any

from triton_lora.builder.tasks.definition import TaskDefinition
from triton_lora.builder.tasks.text import TEXT_MODEL, is_text_model, last_token, text_inputs


def _forward(model: Any, input_ids: Any, attention_mask: Any) -> dict[str, Any]:
    # In fp32, since a sum over tokens or of squares can overflow fp16.
    hidden = model(input_ids, attention_mask=attention_mask).last_hidden_state.float()
    pooled = {
        "mean_embedding": (hidden * attention_mask[..., None]).sum(1),
        "first_token_embedding": hidden[:, 0],
        "last_token_embedding": last_token(hidden, attention_mask),
    }
    return {name: v / (v * v).sum(1, keepdim=True).sqrt() for name, v in pooled.items()}


TASK = TaskDefinition(
    model_class="transformers.AutoModel",
    accepts=is_text_model,
    needs=TEXT_MODEL,
    inputs=text_inputs,
    forward=_forward,
    peft_task_types=("FEATURE_EXTRACTION",),
)
