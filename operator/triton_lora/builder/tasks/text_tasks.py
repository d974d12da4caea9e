"""The tasks that take `input_ids` and `attention_mask`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from triton_lora.api.model import Json
from triton_lora.api.recipe import Task
from triton_lora.builder.sentences import ATTRIBUTE
from triton_lora.builder.tasks.definition import IN_BLOCKS, TaskDefinition, architectures_of
from triton_lora.builder.tasks.text import (
    SEGMENTS_ATTRIBUTE,
    is_text_model,
    pool,
    text_inputs,
    unit_length,
)

_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel")


def _run(model: Any, input_ids: Any, mask: Any) -> Any:
    """Calls the model with all that its tokenizer would have given it."""
    rule = getattr(model, SEGMENTS_ATTRIBUTE, None)
    more = {"token_type_ids": rule.of(input_ids, mask)} if rule else {}
    return model(input_ids, attention_mask=mask, **more)


def _outputs(*names: str) -> Callable[..., dict[str, Any]]:
    """Returns a `forward` that serves these outputs of the model as they are."""

    def forward(model: Any, input_ids: Any, attention_mask: Any) -> dict[str, Any]:
        result = _run(model, input_ids, attention_mask)
        return {name: result[name] for name in names}

    return forward


def _classify(model: Any, input_ids: Any, attention_mask: Any) -> dict[str, Any]:
    if hasattr(model, "score"):
        # A decoder classifies by its last token. transformers finds that by the padding token
        # alone, which training scripts set in code, so the base may name another or none.
        hidden = model.base_model(input_ids, attention_mask=attention_mask).last_hidden_state
        counts = _without_padding(input_ids, attention_mask, model.config.pad_token_id)
        return {"logits": model.score(pool("lasttoken", hidden, counts))}
    return {"logits": _run(model, input_ids, attention_mask).logits}


def _without_padding(input_ids: Any, mask: Any, padding: int | None) -> Any:
    """Masks the padding token too. A row of nothing else keeps its first token."""
    if padding is None:
        return mask
    rest = mask * (input_ids != padding)
    return rest + (rest.sum(1, keepdim=True) == 0) * mask * (mask.cumsum(1) == 1)


def _embed(model: Any, input_ids: Any, attention_mask: Any) -> dict[str, Any]:
    """Returns the three usual poolings at unit length, and what sentence-transformers gives.

    The last needs a modules.json, since nothing else says how a model is pooled.
    """
    # In fp32, since a sum over tokens or of squares can overflow fp16.
    hidden = _run(model, input_ids, attention_mask).last_hidden_state.float()
    outputs = {
        "mean_embedding": unit_length(pool("mean", hidden, attention_mask)),
        "first_token_embedding": unit_length(pool("cls", hidden, attention_mask)),
        "last_token_embedding": unit_length(pool("lasttoken", hidden, attention_mask)),
    }
    if (head := getattr(model, ATTRIBUTE, None)) is not None:
        outputs["sentence_embedding"] = head(hidden, attention_mask)
    return outputs


def _is_language_model(config: Json) -> bool:
    names = architectures_of(config)
    return is_text_model(config) and any(name.endswith(_LANGUAGE_MODELS) for name in names)


_text_task = partial(
    TaskDefinition,
    accepts=is_text_model,
    needs="an encoder-only or decoder-only text model",
    inputs=text_inputs,
)
TASKS: dict[Task, TaskDefinition] = {
    "causal-lm": _text_task(
        model_class="transformers.AutoModelForCausalLM",
        accepts=_is_language_model,
        needs="a decoder-only language model with its head",
        forward=_outputs("logits"),  # at every position, from one pass with no key-value cache
        architectures=_LANGUAGE_MODELS,
        usual_modules=IN_BLOCKS,
        mixes_adapters=False,
        peft_task_types=("CAUSAL_LM",),
        parts=("language-model head",),
    ),
    "feature-extraction": _text_task(
        model_class="transformers.AutoModel",
        forward=_outputs("last_hidden_state"),
        architectures=("Model",),
        peft_task_types=("FEATURE_EXTRACTION",),
    ),
    "question-answering": _text_task(
        model_class="transformers.AutoModelForQuestionAnswering",
        forward=_outputs("start_logits", "end_logits"),
        architectures=("ForQuestionAnswering", "ForQuestionAnsweringSimple"),
        peft_task_types=("QUESTION_ANS",),
        parts=("question-answering head",),
        head="question-answering head",
    ),
    "sentence-embedding": _text_task(
        model_class="transformers.AutoModel",
        forward=_embed,
        peft_task_types=("FEATURE_EXTRACTION",),
    ),
    "text-classification": _text_task(
        model_class="transformers.AutoModelForSequenceClassification",
        forward=_classify,
        architectures=("ForSequenceClassification",),
        peft_task_types=("SEQ_CLS",),
        parts=("pooler", "classifier"),
        head="classifier",
    ),
    "token-classification": _text_task(
        model_class="transformers.AutoModelForTokenClassification",
        forward=_outputs("logits"),
        architectures=("ForTokenClassification",),
        peft_task_types=("TOKEN_CLS",),
        parts=("classifier",),
        head="classifier",
    ),
}
