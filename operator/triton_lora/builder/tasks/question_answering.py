"""Extractive question answering: for each token, how likely the answer starts or ends there."""

from triton_lora.builder.tasks.text import outputs, text_task

TASK = text_task(
    model_class="transformers.AutoModelForQuestionAnswering",
    forward=outputs("start_logits", "end_logits"),
    architectures=("ForQuestionAnswering", "ForQuestionAnsweringSimple"),
    peft_task_types=("QUESTION_ANS",),
    parts=("question-answering head",),
    head="question-answering head",
)
