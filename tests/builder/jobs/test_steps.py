"""The Jobs' steps for tensorrt-llm, on real MinIO and with the stand-in toolchain."""

import json
import shutil

import numpy as np

from tests.backends.tensorrt_llm.engines import MISSING, write_engine
from tests.builder.jobs.conftest import ENGINE
from tests.llm.tiny import END_ID
from tests.sources.samples import fails
from triton_lora.api.recipe import EngineSettings, LoraSupport, Target
from triton_lora.identity.manifests import Bundle
from triton_lora.identity.parts import engine_part, own_part
from triton_lora.verification.generations import TEXT, decode_text
from triton_lora.verification.samples import SAMPLES_FILE, samples_from_bytes

TARGET = Target(image="triton", runtime="stand-in")
PACKED = {"model.lora_weights.npy", "model.lora_config.npy"}


def test_a_merged_engine_and_the_checkpoint_for_llmapi(run):
    recipe, _ = run.inspect(run.snapshot("base"))

    artifact, probes = run.build(own_part(recipe, TARGET))
    assert set(artifact.files) == {"engine/config.json", "engine/rank0.engine", "tokenizer.json"}
    assert artifact.llm.to_json() == {
        "precision": "fp16",
        "tensorParallelism": 1,
        "maxBatchSize": 8,
        "maxInputLength": 63,
        "maxSequenceLength": 64,
        "endIds": [END_ID],
        "kvBytesPerToken": 2 * 2 * 32 * 2,
        "llmapi": False,
    }
    assert (len(probes.requests), artifact.inconclusive) == (32, False)

    served, probes = run.build(own_part(recipe, TARGET.replace(llmapi=True)))
    assert {"model.py", "checkpoint/model.safetensors"} < set(served.files)
    assert served.llm == artifact.llm.replace(llmapi=True, max_num_tokens=8192)
    assert (set(probes.requests[0].expected), served.inconclusive) == ({TEXT}, False)


def test_fp32_is_refused_but_what_serves_in_it_is_built_for_a_new_pod(run):
    fp32 = ENGINE.model_copy(update={"stated_precision": "fp32"})
    recipe, _ = run.inspect(run.snapshot("base"))
    with fails("UnsupportedPrecision", "engine.precision is fp32"):
        run.inspect(recipe.base, fp32)

    artifact, _ = run.build(own_part(recipe.replace(engine=fp32), TARGET))

    assert artifact.llm.precision == "fp32"


def test_a_runtime_adapter_and_its_shared_engine(run):
    engine = ENGINE.model_copy(update={"lora": LoraSupport(max_rank=4), "stated_precision": None})
    recipe, _ = run.inspect(run.snapshot("base"), engine, "Runtime")

    shared, probes = run.build(engine_part(recipe, TARGET))
    assert (shared.llm.max_lora_rank, probes.requests, shared.inconclusive) == (4, [], False)

    packed, probes = run.build(own_part(recipe, TARGET))
    assert (set(packed.files), packed.llm, packed.inconclusive) == (PACKED, None, False)
    assert packed.task_id
    assert len(probes.requests) == 32
    # This adapter has the highest rank on every module.
    weights = np.load(run.store.download(packed, run.context().scratch) / "model.lora_weights.npy")
    assert shared.llm.largest_lora_bytes == 2 * np.count_nonzero(weights)
    assert (shared.llm.precision, weights.dtype) == ("fp16", np.float16)


def test_an_engine_in_a_repository_is_served_as_it_is(run):
    repository = run.volume / "repository"
    write_engine(run.volume / "base", repository / "llm/1", ranks=1)
    (repository / "llm/config.pbtxt").touch()
    with fails("TokenizerMissing", "tokenizer.json"):
        run.snapshot("repository")
    shutil.copytree(run.volume / "base", repository / "tokenizer")
    base = run.snapshot("repository")
    sample = {"text_input": "The old", "max_tokens": 2, "text_output": " naïve fox"}
    (run.volume / "samples.json").write_text(json.dumps([sample]))

    with fails("BaseIsEngine", "mode: Runtime"):
        run.inspect(base, samples="samples.json")
    with fails("BaseIsEngine", "onnxruntime"):
        run.inspect(base, EngineSettings(backend="onnxruntime"))
    with fails("SamplesRequired"):
        run.inspect(base, mode="Runtime")
    recipe, result = run.inspect(base, mode="Runtime", samples="samples.json")

    assert recipe.precision == "bf16"
    stored = run.store.require("samples", result.samples_key, Bundle).files[SAMPLES_FILE]
    (kept,) = samples_from_bytes(run.store.read_file(stored))
    assert decode_text(kept.expected[TEXT]) == sample["text_output"]

    # No toolchain is needed, not even the stand-in.
    shared, _ = run.build(engine_part(recipe, Target(image="triton")))
    name = "engine/rank0.engine"
    assert shared.files[name] == run.store.require("bases", base, Bundle).files[name]
    assert (shared.llm.max_input_length, shared.llm.end_ids) == (96, [END_ID])

    packed, probes = run.build(own_part(recipe, TARGET))
    assert (set(packed.files), packed.inconclusive) == (PACKED, True)
    assert [probe.expected for probe in probes.requests] == [{}]


def test_an_engine_that_could_not_load_is_never_stored(run):
    write_engine(run.volume / "base", run.volume / "engine", tokens_per_block=MISSING)
    before = run.store.objects()

    with fails("UnusableEngine", "tokens_per_block"):
        run.snapshot("engine")
    assert run.store.objects() == before
