"""Clients send token ids and a mask, and get what the library makes of the whole encoding."""

import json
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers as hf

from tests.builder.onnx.test_fit import fit_of
from tests.builder.tiny_models import TEXT, TINY_MODELS, VOCABULARY, write_tokenizer
from triton_lora.builder.tasks.text import learn_segments

FIRST, SECOND = ["a b c d", "e", "f g"], ["h i", "j k l m n", "o"]
CLASSIFIER = TINY_MODELS["text-classification"]


def trained_with_tokenizer(builds, folder, keeps_it=True):
    trained = builds.train(replace(CLASSIFIER, new_base=lambda: CLASSIFIER.new_base()))
    tokenizer = write_tokenizer(trained.base if keeps_it else folder)
    model = peft.PeftModel.from_pretrained(CLASSIFIER.load(trained.base), trained.adapter).eval()
    return trained, tokenizer, model


def served_and_library(infer, model, encoded):
    sent = {name: encoded[name].numpy() for name in ("input_ids", "attention_mask")}
    with torch.no_grad():
        return infer(sent)["logits"], model(**encoded).logits.numpy()


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_pairs_and_single_texts_get_their_segments(builds, tmp_path, has_tokenizer):
    trained, tokenizer, model = trained_with_tokenizer(builds, tmp_path, has_tokenizer)
    built = builds.build(trained)
    infer = builds.serve(built)

    for texts in ([FIRST, SECOND], [FIRST]):
        for side in ("right", "left"):
            encoded = tokenizer(*texts, padding=True, padding_side=side, return_tensors="pt")
            np.testing.assert_allclose(*served_and_library(infer, model, encoded), atol=1e-5)
    probed = np.concatenate([each.inputs["input_ids"].ravel() for each in built.probes.requests])
    assert (tokenizer.sep_token_id in probed) == has_tokenizer


def test_texts_that_training_joined_by_hand_can_stay_in_one_segment(builds, tmp_path):
    trained, tokenizer, model = trained_with_tokenizer(builds, tmp_path)
    infer = builds.serve(builds.build(trained, text_pairs=False))
    encoded = tokenizer(["a b [SEP] c d"], return_tensors="pt")
    np.testing.assert_allclose(*served_and_library(infer, model, encoded), atol=1e-5)


def xlnet():
    special = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>"]
    pieces = [(token, 0.0) for token in (*special, *(f"▁{e}" for e in "abcdefghijklmno"))]
    config = hf.XLNetConfig(vocab_size=VOCABULARY, d_model=8, n_layer=1, n_head=1, d_inner=8)
    return hf.XLNetModel(config), hf.XLNetTokenizer(vocab=pieces)


def test_a_head_with_other_names_is_not_called_missing(builds):
    head = ["sequence_summary", "logits_proj"]
    lora = {"task_type": "SEQ_CLS", "target_modules": ["layer_1"], "modules_to_save": head}
    trained = builds.train(replace(CLASSIFIER, new_base=lambda: xlnet()[0], lora=lora))
    assert fit_of(trained)[0].graph == {"num_labels": 2}


def funnel():
    config = hf.FunnelConfig(vocab_size=VOCABULARY, d_model=8, block_sizes=[1], n_head=1)
    tokens = ["<pad>", "<unk>", "<cls>", "<sep>", "<mask>", "<s>", "</s>", *"abcdefghijklmno"]
    return hf.FunnelModel(config), hf.FunnelTokenizer(vocab={t: n for n, t in enumerate(tokens)})


@pytest.mark.parametrize("family", [xlnet, funnel])
def test_a_class_token_keeps_a_segment_of_its_own(family):
    model, tokenizer = family()
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    rule = learn_segments(model, tokenizer)
    for texts in ([FIRST, SECOND], [FIRST]):
        encoded = tokenizer(*texts, padding=True, return_tensors="pt")
        real = encoded.attention_mask.bool()
        segments = rule.of(encoded.input_ids, encoded.attention_mask)
        assert 2 in segments
        assert segments[real].tolist() == encoded.token_type_ids[real].tolist()


def test_no_segments_where_the_library_would_pass_none(tmp_path):
    tokenizer, bert = write_tokenizer(tmp_path), hf.BertModel(hf.BertConfig(**TEXT))
    assert learn_segments(bert, tokenizer).separator == tokenizer.sep_token_id
    assert learn_segments(hf.DistilBertModel(hf.DistilBertConfig(**TEXT)), tokenizer) is None
    assert learn_segments(hf.BertModel(hf.BertConfig(**TEXT, type_vocab_size=1)), tokenizer) is None

    path = tmp_path / "tokenizer_config.json"
    names = {"model_input_names": ["input_ids", "attention_mask"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | names))
    assert learn_segments(bert, hf.AutoTokenizer.from_pretrained(tmp_path)) is None


@pytest.mark.parametrize(("settings", "limit"), [({}, 40), ({"max_sequence_length": 12}, 12)])
@pytest.mark.parametrize("name", ["text-classification", "causal-lm"])
def test_a_text_that_is_too_long_is_told_the_limit(builds, name, settings, limit):
    infer = builds.serve(builds.build(builds.train(name), **settings))

    def ask(length):
        return infer(dict.fromkeys(("input_ids", "attention_mask"), np.ones((2, length), np.int64)))

    assert np.isfinite(ask(limit)["logits"]).all()
    with pytest.raises(Exception, match=f"too long: this model takes at most {limit} tokens"):
        ask(limit + 1)
