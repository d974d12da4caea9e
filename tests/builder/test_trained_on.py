"""The base that an adapter's config names, against the base that it is given."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.sources.samples import as_json
from tests.sources.test_hub import NEW, HubStandIn
from triton_lora.api.recipe import MergeOptions
from triton_lora.builder.trained_on import require_trained_on
from triton_lora.errors import Refusal

BOTH_WAYS = """
import json, sys
from typer.testing import CliRunner
from triton_lora.cli.main import app

for command in json.loads(sys.argv[1]):
    command.append("--base=hf://acme/lora")
    refused = CliRunner().invoke(app, command)
    assert refused.exit_code == 1, command
    assert "trained on a/b" in refused.output + str(refused.exception), (command, refused)
    taken = CliRunner().invoke(app, [*command, "--allow-other-base"])
    assert taken.exit_code == 0, (command, taken)
"""


@pytest.fixture(scope="module")
def hub():
    with HubStandIn() as server:
        server.routes["/api/models/acme/working-title"] = as_json({"id": "acme/parser-1"})
        yield server


@pytest.fixture(scope="module")
def check(builds, hub, tmp_path_factory):
    adapter = builds.train("text-classification").adapter
    path = adapter / "adapter_config.json"
    saved, folder = json.loads(path.read_text()), tmp_path_factory.mktemp("base")

    def check(named, base, model_type="bert"):
        path.write_text(json.dumps(saved | {"base_model_name_or_path": named}))
        address = base if "://" in base else f"hf://{base}"
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        require_trained_on(adapter, MergeOptions(), address, folder, hub.url)

    return check


@pytest.mark.parametrize(
    ("named", "base"),
    [
        ("bert-base-uncased", "google-bert/bert-base-uncased@main"),
        ("openai-community/gpt2", "gpt2"),
        ("cross-encoder/ms-marco-MiniLM-L-6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"),
        ("THUDM/glm-4-9b-hf", "zai-org/GLM-4-9B-hf"),
        ("meta-llama/Meta-Llama-3.1-8B", "meta-llama/Llama-3.1-8B"),
        ("unsloth/llama-3-8b-Instruct-bnb-4bit", "meta-llama/Meta-Llama-3-8B-Instruct"),
        ("unsloth/qwen3-4b-unsloth-bnb-4bit", "Qwen/Qwen3-4B"),
        ("TheBloke/Llama-2-7B-Chat-GPTQ", "meta-llama/Llama-2-7b-chat-hf"),
        ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4"),
        ("RedHatAI/Llama-3.2-1B-quantized.w8a8", "meta-llama/Llama-3.2-1B"),
        ("acme/working-title", "acme/parser-1"),
        ("acme/parser-1", "acme/working-title"),
        # Nothing to compare: a folder on the training machine, or a base that is not from the Hub.
        ("/data/llama", "acme/lora"),
        ("./base", "acme/lora"),
        ("models/llama-3", "acme/lora"),
        ("merged_model", "acme/lora"),
        ("C:\\models\\bert", "acme/lora"),
        (None, "acme/lora"),
        ("acme/other", "s3://bases/bert"),
    ],
)
def test_the_same_model_under_another_name_is_taken(check, named, base):
    check(named, base)


@pytest.mark.parametrize(
    ("named", "base"),
    [
        ("bert-base-cased", "google-bert/bert-base-uncased"),
        ("gpt2", "distilbert/distilgpt2"),
        ("Qwen/Qwen2.5-7B", "Qwen/Qwen2.5-7B-Instruct"),
        ("Qwen/Qwen2.5-1.5B", "Qwen/Qwen2.5-15B"),
        ("unsloth/llama-3-8b-bnb-4bit", "meta-llama/Llama-3.1-8B"),
        ("mistralai/Mistral-7B-v0.1", "mistralai/Mistral-7B-v0.3"),
        ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"),
        ("/root/.cache/huggingface/hub/models--acme--other/snapshots/1f", "acme/lora"),
    ],
)
def test_another_model_is_refused(check, named, base):
    with pytest.raises(Refusal, match="allowOtherBase") as raised:
        check(named, base)
    assert raised.value.reason == "WrongBase"
    assert base in raised.value.message


@pytest.mark.parametrize("model_type", [None, "clip_text_model"])
def test_a_diffusion_lora_may_be_used_on_any_checkpoint(check, model_type):
    check("stabilityai/sd-turbo", "acme/anime/text_encoder", model_type)


def test_every_command_needs_the_consent(llm, hub, tmp_path, monkeypatch):
    base, adapter = llm[0], shutil.copytree(llm[1], tmp_path / "adapter")
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "a/b"}))
    hub.commits[NEW] = {each.name: each.read_bytes() for each in base.iterdir()}
    # The Hub's client reads these when it is imported, so the commands get a process.
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("TRITON_LORA_LLM_STAND_IN", "1")
    given, building = f"--adapter={adapter}", ["--backend=tensorrt-llm", "--max-sequence-length=64"]
    commands = [
        ["inspect", str(adapter)],
        ["merge", given, "--out=merged"],
        ["pack", given, "--out=packed"],
        ["build", given, "--name=a", "--out=built", *building],
        ["export", f"--adapter=a={adapter}", "--out=exported", *building],
    ]

    subprocess.run(
        [sys.executable, "-c", BOTH_WAYS, json.dumps(commands)], cwd=tmp_path, check=True
    )
