"""What `triton-lora export` refuses, and what it leaves on disk."""

import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.export.commands import contents, export, exported
from tests.llm import tiny
from triton_lora.export.repository import new_entries


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--adapter=s3://bucket/key?signature=1"], "Give each --adapter a name"),
        (["--adapter=one=again"], "names one twice"),
        (["--adapter=triton-lora-generate=x"], "cannot be served"),
        (["--mount-path=models"], "must be an absolute path"),
        (["--mount-path=/my models"], "without spaces or quotes"),
        (["--precision=fp32"], "--precision is fp32"),
        (["--max-lora-rank=8"], "needs --mode Runtime"),
        (["--mode=Runtime", "--max-lora-rank=0"], "--max-lora-rank: "),
        (["--mode=Runtime", "--lora-module=q proj"], "--lora-module: "),
        (["--mode=Runtime", "--lora-cache-memory=lots"], "--lora-cache-memory: "),
        (["--mode=Runtime", "--llmapi"], "--llmapi needs --mode Merged"),
        (["--backend=onnxruntime", "--llmapi"], "needs --backend tensorrt-llm"),
        (["--scale-per-request", "--mode=runtime"], "needs --backend tensorrt or onnxruntime"),
        (["--backend=onnxruntime", "--sagemaker", "--adapter=two=x"], "an archive for each"),
        (["--sagemaker", *(f"--adapter=a{n}=x" for n in range(20))], "variable holds 1024"),
    ],
)
def test_bad_options_are_named_before_any_work(tmp_path, options, message):
    result = export("absent", {"one": "absent"}, tmp_path / "new", *options)
    assert message in result.exception.message
    assert not contents(tmp_path)


def test_an_export_is_replaced_only_by_force_and_only_whole(trained, tmp_path):
    first, second, _ = trained.adapters
    out, runtime = tmp_path / "models", ("--mode=Runtime", "--force")
    dora = tiny.write_adapter(trained.base, tmp_path / "dora", sharpen=False, use_dora=True)
    record = exported(trained.base, {first: trained.adapters[first]}, out, *runtime)
    before, adapters = contents(out), {second: trained.adapters[second]}

    (tmp_path / "tritonserver").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "tritonserver").chmod(0o755)
    start = [out / "start.sh", "--log-file=a b"]
    flags = subprocess.check_output(start, env={"PATH": str(tmp_path)}, text=True).splitlines()
    assert flags == [*record.flags, "--log-file=a b"]
    assert "--http-thread-count=32" in flags
    assert not any(b"${" in text for path, text in before.items() if path.suffix == ".pbtxt")

    assert "pass --force" in export(trained.base, adapters, out).exception.message
    refused = export(trained.base, adapters | {"magnitudes": dora}, out, *runtime)
    assert refused.exception.message.startswith("magnitudes: ")
    assert "Building" not in refused.stderr
    (out / "mine").touch()
    assert "has mine" in export(trained.base, adapters, out, *runtime).exception.message
    (out / "mine").unlink()
    assert "no export" in export(trained.base, adapters, tmp_path, *runtime).exception.message
    assert contents(out) == before

    exported(trained.base, adapters, out, "--sagemaker", *runtime)
    assert {each.name for each in out.iterdir()} == {
        "model.tar.gz",
        "environment.json",
        "export.json",
    }
    engine = json.loads((out / "export.json").read_text())["adapters"][second]["engine"]
    with tarfile.open(out / "model.tar.gz") as archive:
        config = archive.extractfile(f"{engine}/config.pbtxt").read().decode()
    assert f'"/opt/ml/model/{engine}/1/engine"' in config


def test_a_failure_among_the_last_moves_puts_everything_back(tmp_path, monkeypatch):
    (tmp_path / "alias").mkdir()
    (tmp_path / "alias/config.pbtxt").write_text("old")
    before, rename = contents(tmp_path), Path.rename

    def failing(source, target):
        if source.match("new/alias"):
            raise PermissionError
        return rename(source, target)

    def replace():
        with new_entries(tmp_path, last="alias") as folder:
            (folder / "engine").mkdir()
            (folder / "alias").mkdir()

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(PermissionError):
        replace()
    assert contents(tmp_path) == before
