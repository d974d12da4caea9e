"""`sentence_embedding` against sentence-transformers' own encode()."""

import json
import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.builder.local_builds import Trained
from tests.builder.onnx.test_fit import fit_of, refusal_of
from tests.builder.tiny_models import TINY_MODELS, stand_in_for_training, write_tokenizer
from triton_lora.verification.probes import judge

TEXTS = ["a b c d e f", "g", "h [SEP] i j"]
WIDTH = 32


def save_base(folder, *chain, **options):
    TINY_MODELS["sentence-embedding"].write_base(folder)
    write_tokenizer(folder)
    chain = [modules.Transformer(str(folder)), *chain]
    model = SentenceTransformer(modules=chain, device="cpu", **options)
    model.save_pretrained(str(folder), create_model_card=False)
    return folder


def train(base, adapter, change=lambda model: None):
    torch.manual_seed(1)
    model = SentenceTransformer(str(base), device="cpu")
    change(model)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["query", "value"]))
    stand_in_for_training(model)
    model.save_pretrained(str(adapter), create_model_card=False)
    return Trained(None, base, adapter, None), model


def assert_encodes(built, builds, model):
    infer = builds.serve(built)
    sent = dict(model.tokenizer(TEXTS, padding=True, return_token_type_ids=False))
    answer = infer({name: np.array(values) for name, values in sent.items()})
    np.testing.assert_allclose(answer["sentence_embedding"], model.encode(TEXTS), atol=1e-5)
    assert judge(built.probes, [infer(each.inputs) for each in built.probes.requests]).conclusive


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    chain = (modules.Pooling(WIDTH, "cls"), modules.Dense(WIDTH, 12), modules.Normalize())
    return save_base(tmp_path_factory.mktemp("base"), *chain)


def test_every_pooling_and_layer_that_the_adapter_trained(builds, tmp_path):
    modes = modules.Pooling.POOLING_MODES
    base = save_base(
        tmp_path / "base",
        modules.Pooling(WIDTH, modes),
        modules.Dense(WIDTH * len(modes), 16, False, torch.nn.GELU(), use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(16),
        modules.Normalize(),
        modules.Dense(16, 16, activation_function=None, use_residual=True),
        truncate_dim=10,
    )
    trained, model = train(base, tmp_path / "adapter")
    model.tokenizer.padding_side = "left"
    assert_encodes(builds.build(trained), builds, model)


def test_an_adapter_without_modules_gets_the_bases(builds, base, tmp_path):
    def freeze(model):
        model[2].requires_grad_(False)

    trained, model = train(base, tmp_path, freeze)
    shutil.rmtree(tmp_path / "2_Dense")
    with_list = fit_of(trained)[0]
    shutil.rmtree(tmp_path / "1_Pooling")
    (tmp_path / "modules.json").unlink()

    assert fit_of(trained)[0] == with_list
    assert_encodes(builds.build(trained), builds, model)


def test_the_adapters_pooling_wins(base, tmp_path):
    def change(model):
        model[1].pooling_mode = "max"
        del model[3]

    sentence = fit_of(train(base, tmp_path, change)[0])[0].sentence
    assert (sentence.pooling, [each.kind for each in sentence.layers]) == (["max"], ["Dense"])


def edit(path, change):
    contents = json.loads(path.read_bytes())
    change(contents)
    path.write_text(json.dumps(contents), encoding="utf-8-sig")


def test_the_pooling_flags_of_earlier_releases_are_read(base, tmp_path):
    trained, _ = train(base, tmp_path)
    flags = {"word_embedding_dimension": WIDTH, "pooling_mode_lasttoken": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(flags))
    assert fit_of(trained)[0].sentence.pooling == ["lasttoken"]


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("modules.json", lambda e: e[2].update(type="mine.Dense"), "the module mine.Dense"),
        ("modules.json", lambda e: e.pop(1), "where Pooling is expected"),
        ("modules.json", lambda e: e[2].update(path="../2_Dense"), "modules.json"),
        ("modules.json", lambda e: e[1].update(path="gone"), "neither the adapter nor the base"),
        ("1_Pooling/config.json", lambda e: e.update(pooling_mode="sum"), "1_Pooling/config.json"),
        ("1_Pooling/config.json", lambda e: e.update(pooling_mode=["cls", "max"]), "is given 64"),
        ("2_Dense/config.json", lambda e: e.update(activation_function="os.Tanh"), "os.Tanh"),
        ("2_Dense/config.json", lambda e: e.update(out_features=5), "weights in 2_Dense"),
        ("2_Dense/config.json", lambda e: e.update(module_input_name="x"), "does not work on"),
    ],
)
def test_what_cannot_be_served_is_refused(base, tmp_path, file, change, words):
    trained, _ = train(base, tmp_path)
    edit(tmp_path / file, change)
    assert words in refusal_of(trained).message


def test_a_prompt_is_the_clients_to_add_unless_the_pooling_skips_it(base, tmp_path):
    trained, _ = train(base, tmp_path)
    prompt = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    edit(tmp_path / "config_sentence_transformers.json", lambda e: e.update(prompt))
    assert any("puts 'q: ' before each text" in note for note in fit_of(trained)[1])

    # A prompt can also be given with each call.
    edit(tmp_path / "config_sentence_transformers.json", lambda e: e.pop("prompts"))
    edit(tmp_path / "1_Pooling/config.json", lambda e: e.update(include_prompt=False))
    assert "leaves out the prompt" in refusal_of(trained).message


def test_clients_are_told_where_encode_cuts_texts(base, tmp_path):
    trained, _ = train(base, tmp_path, lambda model: setattr(model, "max_seq_length", 17))
    assert any("cuts texts at 17 tokens" in note for note in fit_of(trained)[1])


def test_another_task_may_skip_the_bases_modules_but_not_the_adapters(builds, base, tmp_path):
    trained, _ = train(base, tmp_path)
    assert refusal_of(trained, "feature-extraction").reason == "UpdateNotServed"

    shutil.rmtree(tmp_path / "2_Dense")
    assert fit_of(trained, "feature-extraction")[0].sentence is None
    classifier = replace(builds.train("text-classification"), base=base)
    assert fit_of(classifier)[0].task == "text-classification"
