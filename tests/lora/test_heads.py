"""Classifiers whose head is more than a linear layer called `classifier` or `score`."""

import pytest
import transformers
from safetensors.torch import load_file, save_file

from tests.lora.models import TOLERANCE, merge, merge_error, tiny, train
from tests.sources.samples import fails

QUERIES = r".*\.(v_lin|q_head|q_proj|query|layer_1|Wqkv|intermediate\.dense)"


def adapt(folder, saved_as, trained_as, **settings):
    tiny(saved_as).save_pretrained(folder / "base")
    model = getattr(transformers, trained_as).from_pretrained(
        folder / "base", num_labels=5, ignore_mismatched_sizes=True
    )
    adapted = train(model, target_modules=QUERIES, **settings)
    adapted.save_pretrained(folder / "adapter")
    return model, adapted


@pytest.mark.parametrize(
    ("family", "saved_as", "kind", "task", "saved"),
    [
        ("Flaubert", "WithLMHeadModel", "Sequence", "SEQ_CLS", "sequence_summary"),
        ("XLM", "Model", "Sequence", "SEQ_CLS", "sequence_summary"),
        ("XLM", "ForSequenceClassification", "Sequence", None, "sequence_summary"),
        ("XLM", "ForTokenClassification", "Sequence", "SEQ_CLS", "sequence_summary"),
        ("XLM", "ForSequenceClassification", "Token", "TOKEN_CLS", "classifier"),
        ("XLM", "ForSequenceClassification", "Token", None, "classifier"),
        ("XLNet", "ForSequenceClassification", "Sequence", "SEQ_CLS", "logits_proj"),
        ("Funnel", "BaseModel", "Sequence", "SEQ_CLS", "classifier"),
        ("Perceiver", "ForSequenceClassification", "Sequence", "SEQ_CLS", "final_layer"),
        ("T5Gemma", "ForSequenceClassification", "Sequence", "SEQ_CLS", "score"),
    ],
)
def test_a_new_head_answers_as_in_peft(family, saved_as, kind, task, saved, tmp_path):
    trained_as = f"{family}For{kind}Classification"
    model, adapted = adapt(
        tmp_path, family + saved_as, trained_as, task_type=task, modules_to_save=[saved]
    )

    assert merge_error(tmp_path, model, adapted) < TOLERANCE
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.num_labels, config.architectures) == (5, [trained_as])


def test_the_head_of_the_base_is_enough(tmp_path):
    model = tiny("FlaubertForSequenceClassification")
    model.save_pretrained(tmp_path / "base")
    adapted = train(model, target_modules=QUERIES, task_type="SEQ_CLS")
    adapted.save_pretrained(tmp_path / "adapter")

    assert merge_error(tmp_path, model, adapted) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "module"), [("XLM", "sequence_summary"), ("Bart", "classification_head")]
)
def test_a_head_that_peft_did_not_save_is_named(family, module, tmp_path):
    adapt(tmp_path, f"{family}Model", f"{family}ForSequenceClassification", task_type="SEQ_CLS")

    with fails("AdapterMismatch", f"Train with {module} in modules_to_save"):
        merge(tmp_path)


@pytest.mark.parametrize(
    ("family", "saved_as", "kind", "task", "module"),
    [
        ("Bert", "ForMaskedLM", "Sequence", None, "pooler"),
        ("EuroBert", "ForMaskedLM", "Sequence", "SEQ_CLS", "dense"),
        ("FNet", "Model", "Sequence", "SEQ_CLS", "pooler"),
        ("Luke", "Model", "Sequence", "SEQ_CLS", "pooler"),
        ("MobileBert", "ForMaskedLM", "Sequence", "SEQ_CLS", "pooler"),
        ("ModernBert", "Model", "Token", "TOKEN_CLS", "head"),
        ("RemBert", "ForMaskedLM", "Sequence", "SEQ_CLS", "pooler"),
    ],
)
def test_a_random_layer_before_the_classifier_must_be_saved(
    family, saved_as, kind, task, module, tmp_path
):
    tiny(family + saved_as).save_pretrained(tmp_path / "base")
    weights = tmp_path / "base/model.safetensors"
    save_file({k: v for k, v in load_file(weights).items() if "pooler" not in k}, weights)
    model_class = getattr(transformers, f"{family}For{kind}Classification")
    model = model_class.from_pretrained(tmp_path / "base")
    settings = {"target_modules": QUERIES, "task_type": task}

    train(model, modules_to_save=["classifier"], **settings).save_pretrained(tmp_path / "adapter")
    with fails("AdapterMismatch", f"Train with {module} in modules_to_save"):
        merge(tmp_path)

    adapted = train(model, modules_to_save=["classifier", module], **settings)
    adapted.save_pretrained(tmp_path / "adapter")
    assert merge_error(tmp_path, model, adapted) < TOLERANCE


def test_a_pooler_without_weights_is_not_asked_for(tmp_path):
    tiny("MobileBertForMaskedLM", classifier_activation=False).save_pretrained(tmp_path / "base")
    model = transformers.MobileBertForSequenceClassification.from_pretrained(tmp_path / "base")
    adapted = train(model, target_modules=QUERIES, task_type="SEQ_CLS")
    adapted.save_pretrained(tmp_path / "adapter")

    assert merge_error(tmp_path, model, adapted) < TOLERANCE
