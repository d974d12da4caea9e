"""One row of logits per token."""

from triton_lora.builder.tasks.text import outputs, text_task

TASK = text_task(
    model_class="transformers.AutoModelForTokenClassification",
    forward=outputs("logits"),
    architectures=("ForTokenClassification",),
    peft_task_types=("TOKEN_CLS",),
    parts=("classifier",),
    head="classifier",
)
