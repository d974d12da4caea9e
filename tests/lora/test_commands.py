"""`triton-lora merge` and `inspect`, as a user runs them."""

import errno
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import tempfile
import tracemalloc
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

from tests.lora.models import TOLERANCE, answer, error_of, load, merge, overridden, tiny
from triton_lora.cli.completion import answer_kubectl
from triton_lora.cli.main import app
from triton_lora.errors import Outage
from triton_lora.lora import writing
from triton_lora.sources import local

MERGE = ["merge", "--base", "base", "--adapter", "adapter", "--out", "out"]
BUILD = ["--base", "base", "--out", "out", "--backend", "onnxruntime"]
LOCAL_COMMANDS = {
    "merge": MERGE,
    "pack": ["pack", *MERGE[1:]],
    "build": ["build", "--adapter", "adapter", "--name", "a", *BUILD],
    "export": ["export", "--adapter", "a=adapter", *BUILD],
    "inspect": ["inspect", "adapter", "--base", "base"],
}


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return CliRunner().invoke(app, arguments)


def merged_error(llama):
    model, adapted = llama
    return error_of(answer(load(type(model), "out")), answer(adapted), answer(model))


def test_merge_shows_progress_on_a_terminal_and_imports_nothing_heavy(llama):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'boto3', 'ml_dtypes']));"
        "from triton_lora.cli.main import main; main()"
    )
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        command = [sys.executable, "-c", script, *MERGE]
        said = subprocess.check_output(command, stderr=stderr, env=os.environ | {"TERM": "xterm"})
        assert b"Merging" in shown.read(4096)

    assert said.decode().splitlines() == [
        "Wrote out, with 4 tensors changed.",
        "Rounding to fp32 keeps 100.0% of the update, with an error of 0.0% of its size.",
    ]
    assert merged_error(llama) < TOLERANCE


def test_merge_from_an_archive_into_an_empty_folder(llama, tmp_path):
    shutil.make_archive("adapter", "gztar", base_dir="adapter")
    (tmp_path / "out").mkdir()

    assert run(*overridden(MERGE, "--adapter", "adapter.tar.gz")).exit_code == 0
    assert merged_error(llama) < TOLERANCE


def test_merge_never_writes_over_files(llama):
    assert run(*overridden(MERGE, "--out", "base")).exception.reason == "OutputExists"


@pytest.mark.parametrize(
    ("command", "again"),
    [
        *((command, ["--base", "other"]) for command in ("pack", "build")),
        ("merge", ["--scale", "1", "--scale", "2"]),
        ("inspect", ["--base", "other"]),
    ],
)
def test_a_repeated_option_is_a_usage_error(command, again, llama, tmp_path):
    result = run(*LOCAL_COMMANDS[command], *again)

    assert result.exit_code == 2
    assert f"{again[0].partition('=')[0]}: it is given" in result.stderr
    assert not (tmp_path / "out").exists()


def test_an_option_that_takes_a_list_may_be_repeated(llama):
    assert run(*MERGE, "--skip", "unet", "--skip", "text_encoder").exit_code == 0


@pytest.mark.parametrize(
    "option", [("--scale", "nan"), ("--alpha", "0"), ("--skip", "vae"), ("--dtype", "int8")]
)
def test_bad_option_is_named(option):
    assert option[0] in run(*MERGE, *option).exception.message


def test_terminated_merge_leaves_nothing(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "encode", lambda *_: signal.raise_signal(signal.SIGTERM))

    assert run(*MERGE).exit_code == 128 + signal.SIGTERM
    assert sorted(os.listdir(tmp_path)) == ["adapter", "base"]


@pytest.mark.parametrize(
    ("command", "status"),
    [("merge", 143), ("pack", 143), ("inspect", 143), ("build", 130), ("export", 130)],
)
def test_terminated_command_removes_what_it_fetched(command, status, llama, tmp_path, monkeypatch):
    def terminate(*_):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    shutil.make_archive("base", "zip", "base")
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setattr(local, "arrange", terminate)

    assert run(*overridden(LOCAL_COMMANDS[command], "--base", "base.zip")).exit_code == status
    assert not list(tmp_path.glob("scratch/triton-lora-*"))


@pytest.mark.parametrize("command", ["merge", "pack", "build", "export"])
def test_output_whose_name_is_too_long_is_named(command, llama):
    assert isinstance(
        run(*overridden(LOCAL_COMMANDS[command], "--out", "x" * 300)).exception, Outage
    )


def test_output_that_cannot_be_written_is_named(llama):
    assert isinstance(run(*overridden(MERGE, "--out", "base/config.json/out")).exception, Outage)


@pytest.mark.parametrize("command", LOCAL_COMMANDS)
def test_tab_offers_files_to_a_local_command(command, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())

    answer_kubectl(app, [command, "--base", ""])

    assert capsys.readouterr().out.splitlines()[-1] == ":0"


def test_merge_where_the_kernel_cannot_copy(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(
        os, "sendfile", Mock(side_effect=OSError(errno.EINVAL, "not on this system"))
    )

    merge(tmp_path)

    assert merged_error(llama) < TOLERANCE


def test_memory_does_not_follow_the_size_of_a_tensor(tmp_path):
    weight = np.ones((4096, 2048), np.float32)
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text("{}")
    save_file({"changed.weight": weight, "kept.weight": weight}, "base/model.safetensors")
    factors = {"lora_down.weight": weight[:2], "lora_up.weight": weight[:, :2].copy()}
    factors["dora_scale"] = weight[:1]
    save_file({f"lycoris_changed.{role}": value for role, value in factors.items()}, "adapter")

    tracemalloc.start()
    try:
        merge(tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < weight.nbytes / 8


def test_inspect_reports_the_adapter_and_its_fit(llama):
    report = json.loads(run("inspect", "adapter", "--base", "base", "-o", "json").stdout)

    (part,) = report["parts"]
    assert (report["layout"], part["ranks"], part["alphas"]) == ("peft", [3], [7])
    assert "model.layers.1.self_attn.v_proj" in part["modules"]
    assert report["digest"].startswith("sha256:")
    assert report["base"] == {"fits": True, "changedTensors": 4, "configChanges": {}}


def test_inspect_still_describes_an_adapter_that_does_not_fit(llama):
    tiny("BertModel").save_pretrained("other")

    result = run("inspect", "adapter", "--base", "other")

    assert result.exit_code == 1
    assert "self_attn.q_proj (2)" in result.stdout
    assert "does not fit (AdapterMismatch)" in result.stdout


def test_inspect_gives_a_refusal_as_json_too(tmp_path):
    (tmp_path / "adapter.bin").write_text("not weights")

    result = run("inspect", "adapter.bin", "-o", "json")

    assert (result.exit_code, json.loads(result.stdout)["reason"]) == (1, "CorruptAdapter")


@pytest.mark.parametrize("fault", ["no config", "second alpha", "untrained"])
def test_inspect_without_a_base_notes_what_every_merge_refuses(fault, llama, tmp_path):
    options = ["--alpha", "99"] if fault == "second alpha" else []
    if fault == "no config":
        (tmp_path / "adapter/adapter_config.json").unlink()
    if fault == "untrained":
        file = tmp_path / "adapter/adapter_model.safetensors"
        save_file({name: tensor * 0 for name, tensor in load_file(file).items()}, file)

    result, refusal = run("inspect", "adapter", *options), run(*MERGE, *options).exception

    assert result.exit_code == 0
    assert f"({refusal.reason}). {refusal.message}" in result.stdout
    assert "Assumed" not in result.stdout + run(*LOCAL_COMMANDS["inspect"], *options).stdout


def test_inspect_refuses_an_empty_base(llama):
    result = run("inspect", "adapter", "--base", "", "-o", "json")

    assert (result.exit_code, json.loads(result.stdout).get("reason")) == (1, "InvalidOptions")
