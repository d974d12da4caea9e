"""What is detected and refused from the base's index, before any export."""

import json
from dataclasses import replace
from functools import partial

import pytest
import safetensors.numpy
import torch
import transformers as hf

from tests.builder.generate_model_types import table
from tests.builder.tiny_models import TEXT, TINY_MODELS
from triton_lora.api.recipe import EngineSettings, MergeOptions
from triton_lora.builder.bases import open_base
from triton_lora.builder.detection import part_of, possible_tasks
from triton_lora.builder.interface import Candidate
from triton_lora.builder.onnx.fit import check_fit
from triton_lora.builder.tasks.definition import TABLE
from triton_lora.builder.tasks.text import sequence_axis
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex


def fit_of(trained, task=None, config=None, **settings):
    base = open_base(trained.base)
    index = base.index.model_copy(update={"config": base.index.config | (config or {})})
    base, engine = replace(base, index=index), EngineSettings(**settings)
    return check_fit(Candidate(base, trained.adapter, MergeOptions(), engine, task))


def refusal_of(trained, task=None, **changes):
    with pytest.raises(Refusal) as raised:
        fit_of(trained, task, **changes)
    return raised.value


def edit_config(trained, **changes):
    path = trained.adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", sorted(TINY_MODELS.keys() - {"sentence-embedding"}))
def test_the_task_is_detected(builds, name):
    trained = builds.train(name)
    assert fit_of(trained)[0].task == trained.task


def test_an_embedding_model_gives_hidden_states_unless_told_otherwise(builds):
    assert fit_of(builds.train("sentence-embedding"))[0].task == "feature-extraction"


def test_a_new_head_sets_the_label_count(builds):
    fit, _ = fit_of(builds.train("token-classification"))
    assert (fit.task, fit.graph) == ("token-classification", {"num_labels": 5})


def test_a_head_of_unknown_purpose_needs_a_task(builds):
    trained = builds.train("text-classification")
    edit_config(trained, task_type=None)

    refusal = refusal_of(trained)
    assert refusal.reason == "AmbiguousTask"
    assert "text-classification, token-classification" in refusal.message
    assert fit_of(trained, "text-classification")[0].graph == {"num_labels": 2}


def test_the_class_that_peft_wrapped_settles_the_task(builds):
    trained = builds.train("text-classification", task_type=None, modules_to_save=["classifier"])
    assert fit_of(trained)[0].task == "text-classification"


@pytest.mark.parametrize(
    ("name", "task", "fragment"),
    [
        ("text-classification", "feature-extraction", "trained for SEQ_CLS"),
        ("token-classification", "text-classification", "trained for TOKEN_CLS"),
        ("text-classification", "image-classification", "needs a transformers vision model"),
        ("feature-extraction", "causal-lm", "the base is a RobertaForMaskedLM"),
    ],
)
def test_another_task_is_refused(builds, name, task, fragment):
    refusal = refusal_of(builds.train(name), task)
    assert refusal.reason == "WrongTask"
    assert fragment in refusal.message


def test_a_task_that_cannot_be_served_is_refused(builds):
    trained = builds.train("sentence-embedding")
    edit_config(trained, task_type="SEQ_2_SEQ_LM")
    assert "trained for SEQ_2_SEQ_LM" in refusal_of(trained).message


def test_a_head_that_nobody_brings_is_refused(builds):
    trained = builds.train("sentence-embedding", task_type=None)
    assert refusal_of(trained, "text-classification").reason == "MissingHead"


@pytest.mark.parametrize(
    ("model_type", "name", "part"),
    [
        ("distilbert", "pre_classifier.weight", "classifier"),
        ("bart", "classification_head.out_proj.weight", "classifier"),
        ("xlm", "sequence_summary.summary.weight", "classifier"),
        ("perceiver", "perceiver.decoder.decoder.final_layer.weight", "classifier"),
        ("bert", "pooler.dense.weight", "pooler"),
        ("bert", "qa_outputs.weight", "question-answering head"),
        ("longcat_flash", "model.layers.0.mlp.router.classifier.weight", None),
    ],
)
def test_every_label_layer_counts_as_the_classifier(model_type, name, part):
    assert part_of(name, BaseIndex(config={"model_type": model_type}, tensors={})) == part


def test_the_bases_head_serves_only_its_own_task(builds):
    tagger = replace(
        TINY_MODELS["token-classification"],
        new_base=lambda: hf.BertForTokenClassification(hf.BertConfig(**TEXT)),
        load=hf.AutoModelForTokenClassification.from_pretrained,
    )
    trained = builds.train(tagger, task_type=None, target_modules=["query"])

    fit, _ = fit_of(trained)
    assert (fit.task, fit.graph) == ("token-classification", {})
    assert refusal_of(trained, "text-classification").reason == "MissingHead"


def test_a_head_without_the_layer_before_it_is_refused(builds):
    distilbert = replace(
        TINY_MODELS["token-classification"],
        load=partial(hf.AutoModelForTokenClassification.from_pretrained, num_labels=2),
    )
    trained = builds.train(distilbert, task_type=None, modules_to_save=["classifier"])
    assert "pre_classifier" in refusal_of(trained, "text-classification").message


def test_an_update_outside_the_graph_is_refused_unless_it_is_untrained(builds):
    trained = builds.train("sentence-embedding", target_modules=["query", "pooler.dense"])
    refusal = refusal_of(trained)
    assert refusal.reason == "UpdateNotServed"
    assert "pooler.dense.weight" in refusal.message

    path = trained.adapter / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    tensors["base_model.model.pooler.dense.lora_B.weight"] *= 0
    safetensors.numpy.save_file(tensors, path)
    assert "Left out pooler.dense.weight" in fit_of(trained)[1][0]


@pytest.mark.parametrize(
    ("config", "fragment"),
    [
        ({"model_type": "homemade"}, "never run"),
        ({"is_encoder_decoder": True}, "no task can serve"),
        ({"model_type": "wav2vec2", "conv_dim": [8]}, "no task can serve"),
        ({"model_type": "t5"}, "no task can serve"),
    ],
)
def test_an_unsupported_base_is_refused(builds, config, fragment):
    refusal = refusal_of(builds.train("text-classification"), config=config)
    assert refusal.reason == "UnsupportedBase"
    assert fragment in refusal.message


@pytest.mark.parametrize(
    ("name", "limit"), [("text-classification", 40), ("feature-extraction", 38)]
)
def test_a_sequence_beyond_the_positions_is_refused(builds, name, limit):
    trained = builds.train(name)
    assert fit_of(trained, max_sequence_length=limit)[0].task == name
    assert f"only {limit} tokens" in refusal_of(trained, max_sequence_length=limit + 1).message


def test_a_vision_model_that_cannot_classify_has_no_task():
    config = {"model_type": "detr", "num_channels": 3}
    assert possible_tasks(BaseIndex(config=config, tensors={})) == []
    resnet = BaseIndex(config=config | {"model_type": "resnet"}, tensors={})
    assert possible_tasks(resnet) == ["image-classification"]


def test_the_table_of_model_types_is_that_of_the_installed_transformers():
    assert TABLE.read_text() == table(), "run python -m tests.builder.generate_model_types"


def test_a_config_with_a_size_in_quotes_is_refused(builds):
    trained = builds.train("text-classification")
    assert refusal_of(trained, config={"max_position_embeddings": "40"}).reason == "CorruptBase"


@pytest.mark.parametrize("kind", ["bert", "ibert", "roberta-prelayernorm", "xlm-roberta-xl"])
def test_the_longest_text_is_the_longest_that_the_model_takes(kind):
    config = hf.AutoConfig.for_model(kind, **TEXT)
    model = hf.AutoModel.from_config(config)
    longest = sequence_axis(config.to_dict(), EngineSettings()).largest
    model(torch.full((1, longest), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, longest + 1), 5))
