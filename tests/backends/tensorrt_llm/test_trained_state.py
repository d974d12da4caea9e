"""What was trained beside an adapter is in a merged engine, and is never dropped from another."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer
from typer.testing import CliRunner

from tests.backends.tensorrt_llm.test_fit import check, edit
from tests.backends.tensorrt_llm.test_probes import for_llmapi, prompts_of
from tests.llm.builds import build_merged, build_packed
from tests.sources.samples import as_json, fails, write
from triton_lora.api.recipe import EngineSettings, MergeOptions
from triton_lora.builder.bases import open_base
from triton_lora.builder.interface import Candidate
from triton_lora.builder.onnx.fit import check_fit
from triton_lora.cli.main import app
from triton_lora.verification.generations import LOG_PROB

LINEAR = {"rope_type": "linear", "factor": 4.0}


@pytest.fixture
def adapter(llm, tmp_path):
    return shutil.copytree(llm[1], tmp_path / "adapter")


def stretch(base, adapter):
    shutil.copy(base / "config.json", adapter)
    rope = LINEAR | {"rope_theta": 500.0}
    edit(adapter / "config.json", rope_parameters=rope, max_position_embeddings=2048)


def train_norm(base, adapter):
    torch.save({"model.norm.weight": torch.linspace(1, 2, 64)}, adapter / "trainable_params.bin")


def train_dense(base, adapter):
    kinds = {"": "Transformer", "1_Dense": "Dense"}
    modules = as_json(
        [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    )
    write(adapter, {"modules.json": modules, "1_Dense/config.json": b"{}"})
    save_file({"linear.weight": torch.ones(2, 64)}, adapter / "1_Dense/model.safetensors")


def train_value_head(base, adapter):
    save_file({"v_head.summary.weight": torch.ones(1, 64)}, adapter / "value_head.safetensors")


@torch.no_grad()
def test_a_merged_engine_and_its_probes_have_the_positions_and_norms_of_training(llm, adapter):
    base, out = llm[0], adapter.with_name("out")
    stretch(base, adapter)
    train_norm(base, adapter)

    # Longer than the base allows.
    fit, _ = check(base, adapter, mode=None, max_sequence_length=2048)
    built = build_merged(base, adapter, out, precision="fp16", max_sequence_length=2048)

    assert fit != check(*llm, mode=None)[0]
    compiled = json.loads(built.files["engine/config.json"].read_text())["pretrained_config"]
    assert compiled["rotary_base"] == 500
    assert compiled["rotary_scaling"].items() >= LINEAR.items()
    config = transformers.LlamaConfig.from_json_file(adapter / "config.json")
    model = transformers.LlamaForCausalLM.from_pretrained(base, config=config)
    model.load_state_dict(torch.load(adapter / "trainable_params.bin"), strict=False)
    model = peft.PeftModel.from_pretrained(model, adapter)
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    for prompt, probe in zip(prompts_of(built.probes), built.probes.requests, strict=True):
        logits = model(input_ids=torch.tensor([tokenizer.encode(prompt).ids])).logits[0, -1]
        np.testing.assert_allclose(probe.expected[LOG_PROB], logits.log_softmax(0).max(), atol=1e-3)


@pytest.mark.parametrize(
    ("train", "reason", "cause"),
    [
        (stretch, "NeedsMerging", "changes rope_parameters"),
        (train_norm, "NeedsMerging", "model.norm.weight"),
        (train_dense, "UpdateNotServed", "1_Dense"),
        (train_value_head, "UpdateNotServed", "value_head.safetensors"),
    ],
)
def test_a_shared_engine_has_no_place_for_it(train, reason, cause, llm, adapter):
    base, out = llm[0], adapter.with_name("out")
    train(base, adapter)
    command = ["pack", "--base", str(base), "--adapter", str(adapter), "--out", str(out)]

    with fails(reason, cause):
        check(base, adapter, mode="Runtime")
    with fails(reason, cause):
        build_packed(base, adapter, out, precision="fp16")
    with fails(reason, cause):
        CliRunner().invoke(app, command, catch_exceptions=False)


def test_a_copy_of_the_bases_config_is_no_change(llm, adapter):
    shutil.copy(llm[0] / "config.json", adapter)

    assert check(llm[0], adapter, mode="Runtime") == check(*llm, mode="Runtime")


@pytest.mark.parametrize(
    ("train", "cause"), [(train_value_head, "value_head.safetensors"), (train_dense, "1_Dense")]
)
def test_no_merged_language_model_runs_it(train, cause, llm, adapter):
    train(llm[0], adapter)
    graph = EngineSettings(backend="onnxruntime")

    with fails("UpdateNotServed", cause):
        check(llm[0], adapter, mode=None)
    with fails("UpdateNotServed", cause):
        for_llmapi(llm[0], adapter, adapter.with_name("out"))
    with fails("UpdateNotServed"):
        check_fit(Candidate(open_base(llm[0]), adapter, MergeOptions(), graph, "causal-lm"))
