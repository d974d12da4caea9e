"""The tensors whose size an adapter may change: classification heads and the vocabulary."""

import re
from collections.abc import Collection

from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.formats.tensors import Shape
from triton_lora.lora.updates import WeightUpdate

_HEAD = re.compile(
    r"(classifier|classification_head|score|qa_outputs|logits_proj|pooler|sequence_summary)\."
)
_LABEL_LAYER = re.compile(
    r"((\w+_)?(?<!pre_)classifier(\.[0-9]+|\.out_proj|\.linear_out)?|classification_head\.out_proj"
    r"|score(\.out_proj)?|logits_proj)\.(weight|bias)"
)
# Sequence classifiers whose label layer PEFT does not save by default. The name alone does not
# identify such a layer: in XLNet, sequence_summary.summary is a hidden layer.
_SEQUENCE_LABEL_LAYER = {
    **dict.fromkeys(
        ("bart", "bigbird_pegasus", "mbart", "mt5", "mvp", "plbart", "t5", "umt5"),
        "classification_head.out_proj",
    ),
    "flaubert": "sequence_summary.summary",
    "perceiver": "perceiver.decoder.decoder.final_layer",
    "xlm": "sequence_summary.summary",
    "xlnet": "logits_proj",
}
_VOCABULARY = re.compile(r"embed|wte|head|shared|predictions|vocab|output")
_NOT_VOCABULARY = re.compile(r"\.[0-9]+\.|position|norm|dense|transform\b", re.IGNORECASE)

HEAD_OF_TASK = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TASKS_WITH_LABELS = ("SEQ_CLS", "TOKEN_CLS")
_TASKS_WITHOUT_LM_HEAD = (*_TASKS_WITH_LABELS, "QUESTION_ANS", "FEATURE_EXTRACTION")

# Layers before the classifier that a pretrained checkpoint can lack. transformers then fills them
# at random, and PEFT does not save them unless it is told to. Each layer has its model types.
_BEFORE_TOKEN_CLASSIFIER = {"head.dense": "modernbert|modernbert-decoder|modernvbert"}
_BEFORE_SEQUENCE_CLASSIFIER = _BEFORE_TOKEN_CLASSIFIER | {
    "dense": "eurobert",
    "pooler": "albert",
    "pooler.dense": (
        "bert|canine|deberta|deberta-v2|ernie|fnet|gte|layoutlm|luke|markuplm|megatron-bert"
        "|mobilebert|nomic_bert|rembert|roc_bert|squeezebert|tapas"
    ),
    "pre_classifier": "distilbert",
    "sequence_summary.summary": "xlnet",
}


def is_head(name: str) -> bool:
    return bool(_HEAD.search(name))


def may_resize(name: str, shape: Shape, new_shape: Shape, base: BaseIndex) -> bool:
    if not shape or not new_shape or shape[1:] != new_shape[1:]:
        return False
    return bool(label_tensors([name], base, None)) or _has_row_per_token(name, shape, base)


def label_tensors(names: Collection[str], base: BaseIndex, task: str | None) -> list[str]:
    """Returns those of `names` that have one row for each label of the task."""
    layer = _sequence_label_layer(base, task)
    own = [name for name in names if name.rpartition(".")[0] == layer]
    return own or list(filter(_LABEL_LAYER.fullmatch, names))


def _sequence_label_layer(base: BaseIndex, task: str | None) -> str | None:
    model_type = str(base.config.get("model_type"))
    return _SEQUENCE_LABEL_LAYER.get(model_type) if task in ("SEQ_CLS", None) else None


def _has_row_per_token(name: str, shape: Shape, base: BaseIndex) -> bool:
    return (
        shape[:1] == (base.text_config.get("vocab_size"),)
        and bool(_VOCABULARY.search(name))
        and not _NOT_VOCABULARY.search(name)
    )


def size_changes(
    updates: dict[str, WeightUpdate], base: BaseIndex, task: str | None, model_class: str = ""
) -> dict[str, int]:
    """Returns `num_labels` and `vocab_size` if the adapter sets them.

    Refuses a head tensor that is missing or left at its old size. `model_class` is the class
    that PEFT wrapped, which tells the kind of head if there is no task type.
    """
    shapes = {name: tensor.shape for name, tensor in base.tensors.items()}
    # Without a task type, only the adapter's own head tells which kind of classifier it is.
    is_tagger = task is None and "classifier.weight" in updates
    labels = label_tensors(shapes | updates, base, "TOKEN_CLS" if is_tagger else task)
    tokens = [name for name, shape in shapes.items() if _has_row_per_token(name, shape, base)]
    if task in _TASKS_WITHOUT_LM_HEAD:
        tokens = [name for name in tokens if name in updates]
    shapes |= {name: update.shape for name, update in updates.items()}
    if task in _TASKS_WITH_LABELS and not labels:
        raise _missing_layer(_sequence_label_layer(base, task) or "classifier")
    _require_hidden_layer(shapes, base, HEAD_OF_TASK.get(task or "", model_class))

    changes = {}
    if not updates.keys().isdisjoint(labels):
        changes["num_labels"] = _common_rows(labels, shapes)
    if tokens and (rows := _common_rows(tokens, shapes)) != base.text_config["vocab_size"]:
        changes["vocab_size"] = rows
    return changes


def padded_buffers(base: BaseIndex, vocab_size: int) -> dict[str, WeightUpdate]:
    """Resizes BART's final_logits_bias, which PEFT does not save. New tokens get 0."""
    name = "final_logits_bias"
    if name not in base.tensors:
        return {}
    return {name: WeightUpdate(name, (1, vocab_size), name, resizes_columns=True)}


def _common_rows(names: list[str], shapes: dict[str, Shape]) -> int:
    first = names[0]
    for name in names:
        if not shapes[name] or shapes[name][:1] != shapes[first][:1]:
            raise Refusal(
                "AdapterMismatch",
                f"{first} would have shape {list(shapes[first])} and {name} "
                f"{list(shapes[name])}, but they need the same number of rows. Save both with the "
                "adapter, through modules_to_save or save_embedding_layers=True.",
            )
    return shapes[first][0]


def _require_hidden_layer(names: Collection[str], base: BaseIndex, model_class: str) -> None:
    if not model_class.endswith(tuple(HEAD_OF_TASK.values())):
        return
    # With this setting, MobileBERT's pooler has no weights.
    if base.config.get("classifier_activation") is False:
        return
    is_sequence = model_class.endswith(HEAD_OF_TASK["SEQ_CLS"])
    layers = _BEFORE_SEQUENCE_CLASSIFIER if is_sequence else _BEFORE_TOKEN_CLASSIFIER
    for layer, model_types in layers.items():
        is_needed = base.config.get("model_type") in model_types.split("|")
        if is_needed and not any(f".{name}".endswith(f".{layer}.weight") for name in names):
            raise _missing_layer(layer)


def _missing_layer(layer: str) -> Refusal:
    module = "final_layer" if "final_layer" in layer else layer.partition(".")[0]
    return Refusal(
        "AdapterMismatch",
        f"The task's head needs {layer}.weight, and neither the base nor the adapter has it. "
        f"Train with {module} in modules_to_save, or use the base that has this head.",
    )
