"""The next token's logits at every position, from one pass with no key-value cache."""

from triton_lora.api.model import Json
from triton_lora.builder.tasks.definition import architectures_of
from triton_lora.builder.tasks.text import is_text_model, outputs, text_task

_ARCHITECTURES = ("ForCausalLM", "LMHeadModel")


def _accepts(config: Json) -> bool:
    names = architectures_of(config)
    return is_text_model(config) and any(name.endswith(_ARCHITECTURES) for name in names)


TASK = text_task(
    model_class="transformers.AutoModelForCausalLM",
    accepts=_accepts,
    needs="a decoder-only language model with its head",
    forward=outputs("logits"),
    architectures=_ARCHITECTURES,
    peft_task_types=("CAUSAL_LM",),
    parts=("language-model head",),
)
