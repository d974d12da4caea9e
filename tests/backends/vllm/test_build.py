"""What the backend vllm stores and refuses. PEFT gives the answers, and vLLM is not needed."""

import numpy as np
import pytest

from tests.backends.vllm.families import FAMILIES, QUANTISATIONS, quantise, write_family
from tests.llm import tiny
from triton_lora.api.recipe import ANY_TARGET, EngineSettings, MergeOptions, Recipe
from triton_lora.api.serving import LoraCache, ServingSettings
from triton_lora.backends.vllm.rules import RULES
from triton_lora.builder import pipeline
from triton_lora.builder.bases import open_base
from triton_lora.builder.interface import BuildInputs, Candidate
from triton_lora.errors import Refusal
from triton_lora.identity.parts import engine_part, own_part
from triton_lora.verification.generations import LOG_PROB, decode_text, judge_generations


def recipe_of(base, adapter, mode="Runtime", backend="vllm", **settings):
    engine = RULES.engine_settings(EngineSettings(backend=backend, **settings), bool(mode))
    fit, _ = pipeline.check(
        Candidate(open_base(base), adapter, MergeOptions(), engine, None, mode), None
    )
    return Recipe(base="b", adapter="a", options=MergeOptions(), fit=fit, engine=engine, mode=mode)


def build(base, adapter, out, part=own_part, **settings):
    given = part(recipe_of(base, adapter, **settings), ANY_TARGET)
    return pipeline.build(BuildInputs(*given, open_base(base), lambda _: adapter, None), out)


def answers(probes, base, adapter=None):
    reference = tiny.Reference(base, adapter)
    prompts = (decode_text(each.inputs["text_input"]) for each in probes.requests)
    return [{LOG_PROB: np.float32(reference.answer(each, 1).log_probs)} for each in prompts]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("llama"), "llama", sharpen=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_probes_and_stored_weights_are_pefts_in_both_modes(tmp_path, family):
    base, adapter = write_family(tmp_path, family, sharpen=False)
    packed = build(base, adapter, tmp_path / "packed", precision="fp32")
    merged = build(base, adapter, tmp_path / "merged", precision="fp32", mode=None)
    stored = {
        "packed": (packed, base, tmp_path / "packed" / "adapter"),
        "merged": (merged, tmp_path / "merged" / "checkpoint"),
    }

    for built, *model in stored.values():
        for found in (answers(built.probes, base, adapter), answers(built.probes, *model)):
            verdict = judge_generations(built.probes, found)
            assert verdict.conclusive
            assert verdict.error < 1e-3
        with pytest.raises(Refusal, match="wrong answers"):
            judge_generations(built.probes, answers(built.probes, base))


def test_a_layer_that_is_stored_transposed_is_packed_as_any_other(tmp_path):
    base = tiny.write_base(tmp_path / "base", "gpt2", head_dim=..., num_key_value_heads=...)
    lora = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}
    adapter = tiny.write_adapter(base, tmp_path / "adapter", sharpen=False, **lora)

    probes = build(base, adapter, tmp_path / "out", precision="fp32").probes

    assert judge_generations(probes, answers(probes, base, adapter)).error < 1e-3


@pytest.mark.parametrize(
    ("lora", "settings", "words"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"target_modules": ["lm_head"]}, {}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, {}, "embed_tokens"),
        ({"modules_to_save": ["norm"]}, {}, "replaces"),
        ({"r": 12}, {"lora": {"maxRank": 9}}, "maxRank"),
        ({}, {"lora": {"targetModules": ["q_proj"]}}, "targetModules"),
    ],
)
def test_what_vllm_would_skip_needs_merging(llama, tmp_path, lora, settings, words):
    adapter = tiny.write_adapter(llama[0], tmp_path / "adapter", sharpen=False, **lora)

    with pytest.raises(Refusal, match=words) as caught:
        recipe_of(llama[0], adapter, **settings)

    assert caught.value.reason == "NeedsMerging"
    probes = build(llama[0], adapter, tmp_path / "out", mode=None, precision="fp32").probes
    assert judge_generations(probes, answers(probes, llama[0], adapter)).error < 1e-3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_sequence_length": 513}, "positions for only 512"),
        ({"tensor_parallelism": 3}, "Use one of: 1, 2"),
        ({"lora": {"maxRank": 1000}}, "vLLM takes 512"),
        ({"lora": {"targetModules": ["query"]}}, "Choose from down_proj"),
    ],
)
def test_settings_that_vllm_would_not_start_with_are_refused_first(llama, settings, words):
    with pytest.raises(Refusal, match=words):
        recipe_of(*llama, **settings)


def test_the_shared_engine_uses_the_bases_own_weights_and_bounds_its_memory(llama, tmp_path):
    built = build(*llama, tmp_path, engine_part, lora={"maxRank": 9})

    def memory(**serving):
        return RULES.engine_memory(built.llm, 0, ServingSettings(**serving), ANY_TARGET)

    assert built.files["checkpoint/model.safetensors"] == llama[0] / "model.safetensors"
    assert (built.llm.precision, built.llm.max_lora_rank) == ("fp16", 16)
    # Two layers, each with a key and a value of 32 halves.
    assert memory(kv_cache_tokens=2048) - memory(kv_cache_tokens=1024) == 1024 * 2 * 2 * 32 * 2
    one_more = memory(lora_cache=LoraCache(max_adapters=9)) - memory()
    assert one_more == 16 * 2 * (2 * 128 + 2 * 96 + 3 * 160) * 2


def test_fp32_adapters_are_for_cpus(llama):
    recipe, gpu = (
        recipe_of(*llama, precision="fp32"),
        {"resources": {"limits": {"nvidia.com/gpu": 1}}},
    )

    assert RULES.unloadable(recipe, ANY_TARGET, "pod", {}) is None
    assert RULES.unloadable(recipe, ANY_TARGET, "pod", gpu).reason == "UnsupportedPrecision"


@pytest.mark.parametrize("method", QUANTISATIONS)
def test_a_quantised_base_takes_only_runtime_adapters_on_vllm(tmp_path, method):
    plain, adapter = write_family(tmp_path, "llama", sharpen=False)
    base = quantise(plain, tmp_path / "small", method)

    found, expected = (open_base(each).index.tensors.items() for each in (base, plain))
    assert {name: each.shape for name, each in found} == {name: e.shape for name, e in expected}
    assert recipe_of(base, adapter).fit.quantised
    assert build(base, adapter, tmp_path / "out").inconclusive
    for backend, mode in (("vllm", None), ("tensorrt-llm", "Runtime"), ("onnxruntime", None)):
        with pytest.raises(Refusal, match="quantised"):
            recipe_of(base, adapter, mode, backend)
