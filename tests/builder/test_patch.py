"""Which files a build makes, and adapters that reach beyond attention."""

import shutil
from dataclasses import replace

import onnx
import pytest
import transformers as hf

from tests.builder.tiny_models import TINY_MODELS, VOCABULARY, text
from tests.builder.workshop import assert_answers
from triton_lora.api.recipe import EngineSettings, MergeOptions
from triton_lora.builder.onnx.build import build_model
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import read_base_index

ONNXRUNTIME = EngineSettings(backend="onnxruntime")


def build_on(export, trained, out):
    index = read_base_index(trained.base)
    return build_model(export, index, trained.adapter, MergeOptions(), ONNXRUNTIME, out)


def test_a_narrow_adapter_leaves_the_bases_data_in_the_export(workshop, tmp_path):
    trained = workshop.train("text-classification")
    export = workshop.export(trained)
    before = {path: path.read_bytes() for path in export.iterdir()}

    built = build_on(export, trained, tmp_path)

    assert built.files == {
        "model.onnx": tmp_path / "model.onnx",
        "adapter.data": tmp_path / "adapter.data",
        "base.data": export / "base.data",
    }
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "adapter.data"}
    assert {path: path.read_bytes() for path in export.iterdir()} == before
    shutil.copy(export / "base.data", tmp_path)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2)])
def test_a_wide_adapter_makes_one_whole_file(workshop, precision, tolerance):
    trained = workshop.train("text-classification", target_modules="all-linear", use_dora=True)
    built = workshop.build(trained, precision=precision)

    assert set(built.files) == {"model.onnx", "model.data"}
    assert_answers(workshop.serve(built), trained.sample, tolerance)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("side", ["lm_head", "embed_tokens"])
def test_one_side_of_a_tied_pair_changes_alone(workshop, side):
    trained = workshop.train("causal-lm", target_modules=[side])
    assert_answers(workshop.serve(workshop.build(trained)), trained.sample)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_grown_vocabulary_is_served(workshop):
    def load(base):
        model = hf.AutoModelForCausalLM.from_pretrained(base)
        model.resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
        return model

    def with_new_tokens(random):
        inputs = text(random)
        inputs["input_ids"][:, 2] = VOCABULARY + 3
        return inputs

    trained = workshop.train(replace(TINY_MODELS["causal-lm"], load=load, inputs=with_new_tokens))
    built = workshop.build(trained)

    assert built.signature.outputs[0].dims == [-1, VOCABULARY + 4]
    assert_answers(workshop.serve(built), trained.sample)


def test_the_exports_random_head_is_never_served(workshop, tmp_path):
    export = workshop.export(workshop.train("text-classification"))
    with pytest.raises(Refusal, match=r"needs classifier\.bias"):
        build_on(export, workshop.train("sentence-embedding"), tmp_path)


def test_an_update_that_the_graph_lacks_is_refused(workshop, tmp_path):
    export = workshop.export(workshop.train("sentence-embedding"))
    with pytest.raises(Refusal, match="model does not run"):
        build_on(export, workshop.train("text-classification"), tmp_path)


@pytest.mark.parametrize("file", ["export.json", "base.data"])
def test_a_damaged_export_is_named(workshop, tmp_path, file):
    trained = workshop.train("text-classification")
    export = shutil.copytree(workshop.export(trained), tmp_path / "export")
    (export / file).write_bytes((export / file).read_bytes()[:-100])

    with pytest.raises(Refusal, match=file):
        build_on(export, trained, tmp_path / "out")
