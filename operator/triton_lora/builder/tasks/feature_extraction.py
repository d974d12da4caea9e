"""One hidden state per token."""

from triton_lora.builder.tasks.text import outputs, text_task

TASK = text_task(
    model_class="transformers.AutoModel",
    forward=outputs("last_hidden_state"),
    architectures=("Model",),
    peft_task_types=("FEATURE_EXTRACTION",),
)
