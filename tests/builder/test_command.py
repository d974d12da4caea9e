"""`triton-lora build`."""

import shutil
import subprocess
import sys

import peft
import pytest
import transformers
from typer.testing import CliRunner

from tests.builder.local_builds import assert_answers, open_model
from triton_lora.cli.main import app

WITHOUT_TORCH = (
    "import sys; sys.modules['torch'] = None; from triton_lora.cli.main import main; main()"
)
MODEL = "image-classification"  # the quickest to export


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "build-cache"
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


def arguments(trained, repository, name="first"):
    options = {"base": trained.base, "adapter": trained.adapter, "name": name, "out": repository}
    return ["build", "--backend=onnxruntime", *(f"--{k}={v}" for k, v in options.items())]


def build(trained, repository, *options, name="first"):
    return CliRunner().invoke(app, [*arguments(trained, repository, name), *options])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_second_adapter_joins_the_repository_without_torch(builds, tmp_path):
    first, second = builds.train(MODEL), builds.train(MODEL, seed=2)
    result = build(first, tmp_path, "--max-batch-size=4")
    assert (result.exit_code, result.stdout) == (0, f"{tmp_path / 'first'}\n")
    assert "image-classification" in result.stderr
    assert "keeps 100.0% of the update" in result.stderr
    config = (tmp_path / "first/config.pbtxt").read_text()
    assert all(each in config for each in ("max_batch_size: 4", "dev/revision", "LABEL_1"))
    before = contents(tmp_path / "first")

    command = [sys.executable, "-c", WITHOUT_TORCH, *arguments(second, tmp_path, "second")]
    subprocess.run(command, check=True)

    assert {path.name for path in tmp_path.iterdir()} == {"first", "second"}
    assert contents(tmp_path / "first") == before
    assert_answers(open_model(tmp_path / "first/1"), first.sample)
    assert_answers(open_model(tmp_path / "second/1"), second.sample)
    assert all(not p.is_symlink() and p.stat().st_nlink == 1 for p in tmp_path.glob("*/1/*"))


def test_a_model_is_replaced_only_by_force_and_only_by_a_good_one(builds, tmp_path):
    first, second = builds.train(MODEL), builds.train(MODEL, seed=2)
    build(first, tmp_path)
    before = contents(tmp_path)

    assert build(second, tmp_path).exception.reason == "ModelExists"
    assert build(second, tmp_path, "--force", "--task=causal-lm").exception.reason == "WrongTask"
    assert contents(tmp_path) == before
    assert build(second, tmp_path, "--force").exit_code == 0
    assert_answers(open_model(tmp_path / "first/1"), second.sample)


def test_a_failure_leaves_not_even_the_repository(builds, tmp_path):
    trained = builds.train(MODEL)
    (trained.adapter / "adapter_model.safetensors").write_bytes(b"cut short")

    assert build(trained, tmp_path / "new/repository").exception.reason == "CorruptAdapter"
    assert not contents(tmp_path)


def test_a_damaged_cache_is_only_a_miss(builds, tmp_path, cache):
    trained = builds.train(MODEL)
    build(trained, tmp_path)
    shutil.rmtree(tmp_path / "first")
    next(cache.rglob("base.data")).write_bytes(b"")

    assert "Exporting" in build(trained, tmp_path).stderr
    assert_answers(open_model(tmp_path / "first/1"), trained.sample)


def test_bad_settings_are_named_before_any_work(builds, tmp_path):
    trained = builds.train(MODEL)
    assert build(trained, tmp_path, name="../up").exception.reason == "InvalidName"
    assert "max-batch-size" in build(trained, tmp_path, "--max-batch-size=0").exception.message
    assert not contents(tmp_path)


def test_inspect_says_that_no_task_serves_a_base_which_the_adapter_fits(tmp_path):
    config = transformers.T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=1, vocab_size=16)
    model = transformers.T5ForConditionalGeneration(config)
    model.save_pretrained(base := tmp_path / "base")
    lora = peft.LoraConfig(r=2, init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(adapter := tmp_path / "adapter")

    result = CliRunner().invoke(app, ["inspect", str(adapter), f"--base={base}"])

    assert result.exit_code == 1
    assert "does not fit (UnsupportedBase)" in result.stdout
