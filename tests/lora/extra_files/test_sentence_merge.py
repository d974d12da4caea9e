"""A merged folder against sentence-transformers' own encode()."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.builder.test_sentence_modules import TEXTS, WIDTH, save_base, train
from tests.lora.extra_files.both_ways import merge_both_ways, refusal_both_ways
from tests.sources.samples import read, write


@pytest.fixture
def base(tmp_path):
    chain = (modules.Pooling(WIDTH, "cls"), modules.Dense(WIDTH, 12), modules.Normalize())
    return save_base(tmp_path / "base", *chain)


def assert_encodes(folder, model):
    merged = SentenceTransformer(str(folder / "out"), device="cpu")
    np.testing.assert_allclose(merged.encode(TEXTS), model.encode(TEXTS), atol=1e-5)


def other_pooling_and_no_dense(model):
    model[1].pooling_mode = "max"
    del model[2]


def prompted_and_shorter(model):
    model.prompts, model.default_prompt_name = {"query": "b c "}, "query"
    model.max_seq_length = 5


@pytest.mark.parametrize(
    "change", [lambda model: None, other_pooling_and_no_dense, prompted_and_shorter]
)
def test_the_adapters_modules_and_settings_win(change, base, tmp_path):
    _, model = train(base, tmp_path / "adapter", change)

    merge_both_ways(tmp_path)

    assert_encodes(tmp_path, model)


@pytest.mark.parametrize(
    "left_out",
    [
        ["modules.json", "1_Pooling", "2_Dense"],
        ["1_Pooling", "2_Dense"],
        ["2_Dense/model.safetensors"],
    ],
)
def test_what_the_adapter_does_not_bring_is_the_bases(left_out, base, tmp_path):
    _, model = train(base, tmp_path / "whole", lambda model: model[2].requires_grad_(False))
    for name, data in read(tmp_path / "whole").items():
        if not name.startswith(tuple(left_out)):
            write(tmp_path / "adapter", {name: data})

    merge_both_ways(tmp_path)

    assert_encodes(tmp_path, model)


def test_a_module_whose_weights_nobody_has_is_refused(base, tmp_path):
    train(base, tmp_path / "adapter")
    for folder in ("base", "adapter"):
        (tmp_path / folder / "2_Dense/model.safetensors").unlink()

    assert "2_Dense" in refusal_both_ways(tmp_path).message
