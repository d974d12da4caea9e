"""How TensorRT-LLM is called, and what is said when it is absent or fails."""

from dataclasses import replace

import pytest

from triton_lora.backends.tensorrt_llm.engine.toolchain import (
    EnginePlan,
    Toolchain,
    build_engine,
    build_flags,
    portable_config,
)
from triton_lora.errors import Outage, Refusal

PLAN = EnginePlan("fp16", 1, 8, 256, 8192)


@pytest.fixture
def checkpoint(tmp_path):
    (folder := tmp_path / "base").mkdir()
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Puts scripts on an otherwise empty PATH."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))

    def install(name, text):
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
        return folder / name

    return install


def test_only_engines_for_runtime_adapters_get_the_lora_plugin():
    assert "lora" not in " ".join(build_flags(PLAN))
    flags = " ".join(
        build_flags(replace(PLAN, max_lora_rank=16, lora_modules=("attn_q", "attn_v")))
    )
    assert flags.endswith(
        "--lora_plugin auto --max_lora_rank 16 --lora_target_modules attn_q attn_v"
    )


def test_a_config_of_transformers_5_keeps_its_rotary_settings_and_loses_its_code():
    rope = {"rope_type": "linear", "factor": 2.0}
    config = {"rope_parameters": rope | {"rope_theta": 5e5}, "auto_map": {"AutoConfig": "x.Y"}}
    assert portable_config(config) == {"rope_theta": 5e5, "rope_scaling": rope}
    assert portable_config({"rope_theta": 7.0}) == {"rope_theta": 7.0}


def test_a_missing_toolchain_is_told_from_one_without_engines(checkpoint, programs, tmp_path):
    with pytest.raises(Refusal, match="not installed"):
        build_engine(Toolchain(), checkpoint, PLAN, tmp_path / "out")
    programs("trtllm-serve", "")
    with pytest.raises(Refusal, match=r"engines ended with release 1\.2\.1"):
        build_engine(Toolchain(), checkpoint, PLAN, tmp_path / "out")


def test_llmapi_is_taken_from_the_image(tmp_path):
    toolchain = Toolchain(llmapi=tmp_path)
    with pytest.raises(Refusal, match="llmapi model is not in"):
        toolchain.llmapi_files()
    for name in ("model.py", "helpers.py", "model.yaml"):
        (tmp_path / name).touch()
    assert list(toolchain.llmapi_files()) == ["helpers.py", "model.py"]


@pytest.mark.parametrize(
    ("script", "kind", "cause"),
    [
        (
            "echo 'KeyError: 1'; echo 'OSError: x'; echo bye; exit 1",
            Refusal,
            "OSError: x",
        ),
        ("echo '[TRT] [E] OutOfMemory'; echo 'AssertionError'; exit 1", Refusal, "OutOfMemory"),
        ("echo working; kill -9 $$", Refusal, "ended by signal 9"),
        ("echo 'ImportError: libcuda.so.1: cannot open'; exit 1", Outage, "the server's GPU"),
        ("echo source/*; exit 1", Refusal, r"checkpoint: source/config\.json\. If"),
        ("echo {} > versions.json", Refusal, "ended without writing config.json"),
    ],
)
def test_a_failure_is_told_by_its_cause(checkpoint, programs, tmp_path, script, kind, cause):
    python = programs("python3", f"#!/bin/sh\n{script}\n")
    programs("trtllm-build", f"#!{python}\n")
    with pytest.raises(kind, match=cause):
        build_engine(Toolchain(), checkpoint, PLAN, tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"base", "bin", "out"}
