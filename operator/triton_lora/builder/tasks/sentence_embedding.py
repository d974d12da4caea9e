"""Vectors for whole texts.

`sentence_embedding` is what sentence-transformers' encode() gives. It needs a modules.json, since
nothing else says how a model is pooled. The three usual poolings, at unit length, are always there.
"""

from typing import Any

from triton_lora.builder.sentences.modules import ATTRIBUTE
from triton_lora.builder.sentences.pooling import pool, unit_length
from triton_lora.builder.tasks.text import (
    run,
    text_task,
)


def _forward(model: Any, input_ids: Any, attention_mask: Any) -> dict[str, Any]:
    # In fp32, since a sum over tokens or of squares can overflow fp16.
    hidden = run(model, input_ids, attention_mask).last_hidden_state.float()
    outputs = {
        "mean_embedding": unit_length(pool("mean", hidden, attention_mask)),
        "first_token_embedding": unit_length(pool("cls", hidden, attention_mask)),
        "last_token_embedding": unit_length(pool("lasttoken", hidden, attention_mask)),
    }
    if (head := getattr(model, ATTRIBUTE, None)) is not None:
        outputs["sentence_embedding"] = head(hidden, attention_mask)
    return outputs


TASK = text_task(
    model_class="transformers.AutoModel",
    forward=_forward,
    peft_task_types=("FEATURE_EXTRACTION",),
)
