"""A build refuses an update that its precision loses, and not one that is merely weak."""

import logging
import shutil

import pytest
import torch
import transformers

from tests.llm.builds import build_merged
from tests.sources.samples import fails
from triton_lora.verification.probes import is_conclusive


@pytest.mark.parametrize("targets", [["query", "value"], "all-linear"], ids=["side", "whole"])
def test_a_graph_whose_weights_make_the_verdict_inconclusive(builds, targets, caplog):
    trained = builds.train("text-classification", target_modules=targets)
    caplog.set_level(logging.INFO, "triton_lora")

    with fails("UpdateLostInRounding", "Rounding to fp16 .* Set engine.precision"):
        builds.build(trained, scale=1e-3, precision="fp16")

    # TF32 is as noisy as fp16, but the weights hold the update.
    assert not is_conclusive(builds.build(trained, scale=1e-3).probes)
    assert "Rounding to fp32 keeps 100.0%" in caplog.text


def build(base, adapter, out, precision, scale, llmapi):
    return build_merged(base, adapter, out, precision=precision, scale=scale, llmapi=llmapi)


@pytest.mark.parametrize("llmapi", [True, False])
def test_a_language_model_whose_weights_are_rounded_back(llm, tmp_path, llmapi):
    base = shutil.copytree(llm[0], tmp_path / "base")
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(llm[0], dtype=torch.bfloat16).save_pretrained(base)

    with fails("UpdateLostInRounding", "Rounding to bf16 keeps [0-7].*Use mode Runtime"):
        build(base, llm[1], tmp_path / "a", "bf16", 0.003, llmapi)
    assert build(base, llm[1], tmp_path / "b", "fp16", 0.003, llmapi).files


def test_noise_that_merge_would_take_is_refused_where_no_probe_can_vouch(llm, tmp_path):
    with fails("UpdateLostInRounding", r"keeps (9|100).* error of [5-9][0-9]\."):
        build(*llm, tmp_path, "bf16", 0.008, llmapi=True)
