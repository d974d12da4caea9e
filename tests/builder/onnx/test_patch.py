"""Which files a build makes, and adapters that reach beyond attention."""

import shutil

import onnx
import pytest

from tests.builder.local_builds import assert_answers
from triton_lora.errors import Refusal


def test_a_narrow_adapter_leaves_the_bases_data_in_the_export(builds):
    trained = builds.train("text-classification")
    export = builds.export(trained)
    before = {path: path.read_bytes() for path in export.iterdir()}

    built = builds.build(trained, export=export)

    out = built.files["model.onnx"].parent
    assert built.files == {
        "model.onnx": out / "model.onnx",
        "adapter.data": out / "adapter.data",
        "base.data": export / "base.data",
    }
    assert {path.name for path in out.iterdir()} == {"model.onnx", "adapter.data"}
    assert {path: path.read_bytes() for path in export.iterdir()} == before
    shutil.copy(export / "base.data", out)
    onnx.checker.check_model(out / "model.onnx", full_check=True)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2)])
def test_a_wide_adapter_makes_one_whole_file(builds, precision, tolerance):
    trained = builds.train("text-classification", target_modules="all-linear", use_dora=True)
    built = builds.build(trained, precision=precision)

    assert set(built.files) == {"model.onnx", "model.data"}
    assert_answers(builds.serve(built), trained.sample, tolerance)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("side", ["lm_head", "embed_tokens"])
def test_one_side_of_a_tied_pair_changes_alone(builds, side):
    trained = builds.train("causal-lm", target_modules=[side])
    assert_answers(builds.serve(builds.build(trained)), trained.sample)


def test_the_exports_random_head_is_never_served(builds):
    export = builds.export(builds.train("text-classification"))
    with pytest.raises(Refusal, match=r"needs classifier\.bias"):
        builds.build(builds.train("sentence-embedding"), export=export)


def test_an_update_that_the_graph_lacks_is_refused(builds):
    export = builds.export(builds.train("sentence-embedding"))
    with pytest.raises(Refusal, match="model does not run"):
        builds.build(builds.train("text-classification"), export=export)


@pytest.mark.parametrize("file", ["export.json", "base.data"])
def test_a_damaged_export_is_named(builds, tmp_path, file):
    trained = builds.train("text-classification")
    export = shutil.copytree(builds.export(trained), tmp_path / "export")
    (export / file).write_bytes((export / file).read_bytes()[:-100])

    with pytest.raises(Refusal, match=file):
        builds.build(trained, export=export)
