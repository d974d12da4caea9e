"""One row of logits per text."""

from typing import Any

from triton_lora.builder.tasks.text import (
    last_token,
    run,
    text_task,
)


def _forward(model: Any, input_ids: Any, attention_mask: Any) -> dict[str, Any]:
    if hasattr(model, "score"):
        # A decoder classifies by its last token. transformers finds that by the padding token
        # alone, which training scripts set in code, so the base may name another or none.
        hidden = model.base_model(input_ids, attention_mask=attention_mask).last_hidden_state
        counts = _without_padding(input_ids, attention_mask, model.config.pad_token_id)
        return {"logits": model.score(last_token(hidden, counts))}
    return {"logits": run(model, input_ids, attention_mask).logits}


def _without_padding(input_ids: Any, mask: Any, padding: int | None) -> Any:
    """Masks the padding token too. A row of nothing else keeps its first token."""
    if padding is None:
        return mask
    rest = mask * (input_ids != padding)
    return rest + (rest.sum(1, keepdim=True) == 0) * mask * (mask.cumsum(1) == 1)


TASK = text_task(
    model_class="transformers.AutoModelForSequenceClassification",
    forward=_forward,
    architectures=("ForSequenceClassification",),
    peft_task_types=("SEQ_CLS",),
    parts=("pooler", "classifier"),
    head="classifier",
)
