"""Holds the stand-in backend to transformers and PEFT, and to what NVIDIA's source says it does.

The configs and the packing here are the tests' own, so that a mistake which the product shares with
the stand-in would show.
"""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from tritonclient.grpc import InferInput
from tritonclient.utils import InferenceServerException

from tests.llm import tiny
from tests.llm.builds import STAND_IN
from tests.llm.server import triton_server
from tests.llm.tiny import END_ID, ENDING_PROMPT, PROMPTS, TOKENS, Reference
from triton_lora.api.serving import LoraCache, ServingSettings
from triton_lora.backends.tensorrt_llm.engine.limits import engine_facts
from triton_lora.backends.tensorrt_llm.engine.prebuilt import read_engine
from triton_lora.backends.tensorrt_llm.engine.toolchain import (
    EnginePlan,
    build_engine,
    write_checkpoint,
)
from triton_lora.backends.tensorrt_llm.rules import TRANSFER_BUFFER_BYTES, kv_cache_bytes
from triton_lora.backends.tensorrt_llm.serve import engine_folder
from triton_lora.builder.llm.tokens import Vocabulary
from triton_lora.lora.base.checkpoint import open_checkpoint

MODULES = {
    "q_proj": (1, "attn_q"),
    "k_proj": (2, "attn_k"),
    "v_proj": (3, "attn_v"),
    "o_proj": (4, "attn_dense"),
    "gate_proj": (5, "mlp_h_to_4h"),
    "down_proj": (6, "mlp_4h_to_h"),
    "up_proj": (7, "mlp_gate"),
}
SCALARS = {
    "INT32": ["request_output_len", "end_id", "runtime_top_k"],
    "FP32": ["temperature", "runtime_top_p", "repetition_penalty"],
    "BOOL": ["streaming", "stop", "return_log_probs", "exclude_input_in_output"],
    "UINT64": ["seed", "lora_task_id"],
}
TYPES = {name: kind for kind, names in SCALARS.items() for name in names}
NUMPY = {"INT32": np.int32, "FP32": np.float32, "BOOL": bool, "UINT64": np.uint64}
LONGEST = 2**14
# A page holds one adapter of rank 8 on all modules: 2 layers x 12 slots x 8 x 96 values x 2 bytes.
TWO_PAGES = 2 * 36864


def tensor(name, kind, dims, **more):
    return {"name": name, "data_type": f"TYPE_{kind}", "dims": dims, **more}


def engine_config(engine, weights="FP16", **parameters):
    inputs = [tensor(name, kind, [1], reshape={"shape": []}) for name, kind in TYPES.items()]
    inputs += [tensor("input_ids", "INT32", [-1]), tensor("stop_words_list", "INT32", [2, -1])]
    inputs += [tensor("lora_weights", weights, [-1, -1]), tensor("lora_config", "INT32", [-1, -1])]
    parameters = {
        "gpt_model_type": "inflight_fused_batching",
        "gpt_model_path": engine,
        "tokenizer_dir": "",
        "xgrammar_tokenizer_info_path": "",
        "guided_decoding_backend": "",
    } | parameters
    return {
        "backend": "tensorrtllm",
        "max_batch_size": 4,
        "model_transaction_policy": {"decoupled": True},
        "input": [each | {"optional": True} for each in inputs],
        "output": [
            tensor("output_ids", "INT32", [-1, -1]),
            tensor("sequence_length", "INT32", [-1]),
            tensor("cum_log_probs", "FP32", [-1]),
            tensor("output_log_probs", "FP32", [-1, -1]),
        ],
        "parameters": {k: {"string_value": str(v)} for k, v in parameters.items() if v is not None},
    }


def packed(adapter, dtype=np.float16):
    factors = load_file(adapter / "adapter_model.safetensors")
    rows, config = [], []
    for key in (key for key in factors if "lora_A" in key):
        a, b = factors[key], factors[key.replace("_A", "_B")]
        *_, layer, _, module, _, _ = key.split(".")
        rows.append(np.concatenate([a.ravel(), 8 / len(a) * b.ravel()]))
        config.append([MODULES[module][0], int(layer), len(a)])
    width = max(map(len, rows))
    weights = np.array([[np.pad(row, (0, width - len(row))) for row in rows]]).astype(dtype)
    if dtype is ml_dtypes.bfloat16:
        weights = InferInput("lora_weights", weights.shape, "BF16").set_data_from_numpy(weights)
    return {"lora_weights": weights, "lora_config": np.array([config], np.int32)}


class Bench:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder
        self.base = tiny.write_base(folder / "base")
        self.reference = Reference(self.base)
        self.engine = self.build(self.base, "engine")
        self.load("engine", engine_config(self.engine, lora_cache_host_memory_bytes=TWO_PAGES))

    def build(self, base, name, precision="fp16", ranks=1, modules=tuple(MODULES)):
        names = tuple(MODULES[module][1] for module in modules)
        plan = EnginePlan(precision, ranks, 4, LONGEST, 64, 8 if names else None, names)
        checkpoint = self.folder / f"{name}-checkpoint"
        write_checkpoint(open_checkpoint(base), None, Vocabulary(base), precision, checkpoint)
        build_engine(STAND_IN, checkpoint, plan, self.folder / name)
        return self.folder / name

    def load(self, name, config):
        (self.folder / "repository" / name / "1").mkdir(parents=True, exist_ok=True)
        self.server.client.load_model(name, config=json.dumps(config))

    def stream(self, prompt=PROMPTS[0], model="engine", request_id="", **given):
        given = {"request_output_len": TOKENS, "end_id": END_ID, "streaming": True} | given
        tensors = {
            name: np.array([[value]], NUMPY[TYPES[name]]) if name in TYPES else value
            for name, value in given.items()
        }
        tensors["input_ids"] = np.array([self.reference.tokenizer.encode(prompt).ids], np.int32)
        return self.server.stream(model, tensors, request_id)

    def ids(self, *arguments, **given):
        responses = self.stream(*arguments, **given)
        return [token for each in responses for token in each["output_ids"].ravel().tolist()]

    def endless(self, request_id, **given):
        responses = self.stream(
            request_id=request_id, request_output_len=LONGEST, end_id=-1, **given
        )
        next(responses)
        return responses

    def adapter(self, seed, **lora):
        adapter = tiny.write_adapter(self.base, self.folder / f"adapter-{seed}", seed, **lora)
        return adapter, Reference(self.base, adapter).answer(PROMPTS[0]).ids


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    (folder / "repository").mkdir()
    with triton_server(folder / "repository") as server:
        yield Bench(server, folder)


LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    ("family", "ranks", "config"),
    [
        ("llama", 2, {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
        ("mistral", 1, {"sliding_window": None, "dtype": torch.bfloat16}),
        ("qwen2", 1, {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}),
        ("qwen3", 1, {"head_dim": 48}),
    ],
)
def test_each_family_has_the_log_probabilities_of_transformers(bench, family, ranks, config):
    base = tiny.write_base(bench.folder / f"{family}-base", family, **config)
    reference = Reference(base)
    engine = bench.build(base, family, "fp32", ranks, modules=())
    bench.load(family, engine_config(engine, normalize_log_probs="false"))
    prompt = np.array([reference.tokenizer.encode(PROMPTS[2]).ids], np.int32)
    request = {"request_output_len": np.int32([[TOKENS]]), "return_log_probs": [[True]]}

    (answer,) = bench.server.stream(family, request | {"input_ids": prompt})

    expected = reference.answer(PROMPTS[2])
    assert answer["output_ids"].tolist() == [[[*prompt[0], *expected.ids]]]
    np.testing.assert_allclose(answer["output_log_probs"], [[expected.log_probs]], atol=1e-4)
    np.testing.assert_allclose(answer["cum_log_probs"], [[sum(expected.log_probs)]], atol=1e-3)


def test_a_stream_has_stop_words_but_not_the_end_token(bench):
    responses = list(bench.stream(ENDING_PROMPT, return_log_probs=True))
    expected = bench.reference.answer(ENDING_PROMPT)
    assert [r["output_ids"].tolist() for r in responses] == [[[[t]]] for t in expected.ids] + [
        [[[]]]
    ]
    assert [r["sequence_length"].item() for r in responses] == [1, 1, 1, 0]
    assert responses[-1]["output_log_probs"].tolist() == [[[0, 0, 0]]]
    assert responses[-1]["cum_log_probs"] == pytest.approx(sum(expected.log_probs[:3]), abs=0.02)

    ids = bench.reference.answer(PROMPTS[0]).ids
    assert bench.ids(stop_words_list=np.int32([[[5, *ids[2:4]], [1, 3, -1]]])) == ids[:4]


def test_sampling_needs_top_k_or_top_p_and_follows_its_seed(bench):
    greedy, hot = bench.ids(), {"temperature": 5, "end_id": -1}
    assert bench.ids(**hot) == bench.ids(**hot, runtime_top_p=1e-6) == greedy
    drawn = [bench.ids(**hot, runtime_top_k=40, seed=seed) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2] != greedy


def test_requests_interleave_and_a_stopped_one_ends_without_an_error(bench):
    running = bench.endless("long")
    assert bench.ids() == bench.reference.answer(PROMPTS[0]).ids
    assert list(bench.server.stream("engine", {"stop": [[True]]}, "long")) == []
    assert list(running)[-1]["sequence_length"] == 0
    assert "engine: cancelled request 'long'" in bench.server.log()


def test_the_cache_keeps_old_weights_and_evicts_the_idle_task_that_was_used_longest_ago(bench):
    first, first_ids = bench.adapter(1)
    second, second_ids = bench.adapter(2, target_modules=["q_proj", "v_proj"])
    assert first_ids != second_ids
    assert bench.ids(lora_task_id=1, **packed(first)) == first_ids
    assert bench.ids(lora_task_id=2, **packed(second)) == second_ids
    assert bench.ids(lora_task_id=1, **packed(second)) == first_ids

    four_columns = np.pad(packed(second)["lora_config"], ((0, 0), (0, 0), (0, 1)))
    assert bench.ids(lora_task_id=3, **packed(second) | {"lora_config": four_columns}) == second_ids
    assert bench.ids(lora_task_id=1) == first_ids
    with pytest.raises(InferenceServerException, match="LoRA task 2 not found in cache"):
        bench.ids(lora_task_id=2)

    running = [bench.endless(f"task-{task}", lora_task_id=task) for task in (1, 3)]
    with pytest.raises(InferenceServerException, match="PEFT Cache is full"):
        bench.ids(lora_task_id=2, **packed(second))
    list(bench.server.stream("engine", {"stop": [[True]]}, "task-3"))
    list(running[1])
    assert bench.ids(lora_task_id=2, **packed(second)) == second_ids
    assert "engine: evicted task 3" in bench.server.log()
    running[0].close()


def test_bf16_weights_are_applied_and_rows_that_do_not_fit_are_refused(bench):
    engine = bench.build(bench.base, "bf16", "bf16", modules=["q_proj"])
    bench.load("bf16", engine_config(engine, "BF16"))
    adapter, expected = bench.adapter(3, target_modules=["q_proj", "v_proj"])
    good = packed(adapter, ml_dtypes.bfloat16)
    assert bench.ids(model="bf16", lora_task_id=1, **good) == expected

    high_rank = packed(bench.adapter(4, r=16, target_modules=["q_proj"])[0], ml_dtypes.bfloat16)
    with pytest.raises(InferenceServerException, match=r"Invalid low_rank \(16\)"):
        bench.ids(model="bf16", lora_task_id=2, **high_rank)
    for column, value, message in [
        (0, 4, "lora module attn_dense not enabled for this model"),
        (1, 2, "Expected layerId to be in the range"),
        (2, 8, "lora_weights has too few values for attn_q"),
    ]:
        config = good["lora_config"].copy()
        config[0, 0, column] = value
        with pytest.raises(InferenceServerException, match=message):
            bench.ids(model="bf16", lora_task_id=2, **good | {"lora_config": config})
    bench.load("mistyped", engine_config(engine, "FP16"))
    with pytest.raises(InferenceServerException, match="same data type as base model"):
        bench.ids(model="mistyped", lora_task_id=2, **packed(adapter))


def test_it_loads_only_what_the_real_backend_would(bench):
    unpaged = shutil.copytree(bench.engine, bench.folder / "unpaged")
    config = json.loads((unpaged / "config.json").read_text())
    del config["build_config"]["plugin_config"]["tokens_per_block"]
    (unpaged / "config.json").write_text(json.dumps(config))
    for parameters, message in [
        ({"gpt_model_path": unpaged}, "key 'tokens_per_block' not found"),
        ({"gpt_model_path": "/nowhere"}, "Both encoder and decoder model paths are empty"),
        ({"tokenizer_dir": None}, "Cannot find parameter with name: tokenizer_dir"),
        ({"lora_cache_host_memory_bytes": 1000}, "Not enough space allocated to host LoRA cache"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            bench.load("bad", engine_config(bench.engine, **parameters))


def test_an_fp32_engine_answers_one_adapter_and_fails_a_batch_with_two(bench):
    bench.load("fp32", engine_config(bench.build(bench.base, "fp32", "fp32"), "FP32"))
    adapter, expected = bench.adapter(5)
    given = {"model": "fp32", **packed(adapter, np.float32)}
    assert bench.ids(lora_task_id=1, **given) == expected

    running = bench.endless("first", lora_task_id=1, **given)
    with pytest.raises(InferenceServerException, match="not support float input/output"):
        bench.ids(lora_task_id=2, **given)
    running.close()


def test_the_products_config_loads_on_a_gpu_that_is_too_full_for_the_default_cache(bench):
    model = bench.folder / "repository" / "tight"
    shutil.copytree(bench.engine, model / "1" / "engine")
    facts = engine_facts(read_engine(bench.engine), [END_ID])
    # The engine is too small to need a larger share, unless less than this is asked for.
    serving = ServingSettings(lora_cache=LoraCache(gpu_fraction=1e-6))
    free = kv_cache_bytes(facts, serving) + TRANSFER_BUFFER_BYTES + 2 * facts.largest_lora_bytes
    (model / "free-gpu-bytes").write_text(str(int(free)))
    with pytest.raises(InferenceServerException, match="space allocated to device LoRA cache"):
        bench.load("tight", engine_config(bench.engine, lora_cache_gpu_memory_fraction=1e-6))

    (model / "config.pbtxt").write_text(
        engine_folder("tight", facts, serving, str(model.parent)).config
    )
    bench.server.client.load_model("tight")

    assert bench.server.client.is_model_ready("tight")


def test_llmapi_streams_the_whole_text_so_far(bench):
    version = bench.folder / "repository" / "llmapi" / "1"
    version.mkdir(parents=True)
    for name, path in STAND_IN.llmapi_files().items():
        shutil.copyfile(path, version / name)
    settings = {"model": str(bench.base), "triton_config": {"decoupled": True}}
    (version / "model.yaml").write_text(json.dumps(settings))
    switches = ("streaming", "return_finish_reason")
    config = {
        "backend": "python",
        "model_transaction_policy": {"decoupled": True},
        "input": [tensor("text_input", "STRING", [-1])]
        + [tensor(n, "BOOL", [1]) for n in switches],
        "output": [tensor(name, "STRING", [-1]) for name in ("text_output", "finish_reason")],
    }
    bench.load("llmapi", config)
    request = {"text_input": np.array([ENDING_PROMPT], object)} | {n: [True] for n in switches}

    responses = list(bench.server.stream("llmapi", request))

    texts = [bench.reference.answer(ENDING_PROMPT, count).text for count in (1, 2, 3, 4)]
    assert [each["text_output"][0].decode() for each in responses] == texts
    assert [each["finish_reason"][0] for each in responses] == [b"None"] * 3 + [b"stop"]
