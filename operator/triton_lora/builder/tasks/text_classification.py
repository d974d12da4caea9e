"""One row of logits per text."""

from typing import Any

from triton_lora.builder.tasks.definition import TaskDefinition
from triton_lora.builder.tasks.text import TEXT_MODEL, is_text_model, last_token, text_inputs


def _forward(model: Any, input_ids: Any, attention_mask: Any) -> dict[str, Any]:
    if hasattr(model, "score") and model.config.pad_token_id is None:
        # A decoder classifies by its last token. transformers finds that by the padding token,
        # and takes no batch where the base names none, as GPT-2 and Llama do not.
        hidden = model.base_model(input_ids, attention_mask=attention_mask).last_hidden_state
        return {"logits": model.score(last_token(hidden, attention_mask))}
    return {"logits": model(input_ids, attention_mask=attention_mask).logits}


TASK = TaskDefinition(
    model_class="transformers.AutoModelForSequenceClassification",
    accepts=is_text_model,
    needs=TEXT_MODEL,
    inputs=text_inputs,
    forward=_forward,
    architectures=("ForSequenceClassification",),
    peft_task_types=("SEQ_CLS",),
    parts=("pooler", "classifier"),
    head="classifier",
)
