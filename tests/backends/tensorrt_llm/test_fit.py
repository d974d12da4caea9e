"""What the inspect Job accepts and refuses for tensorrt-llm, samples included."""

import json
import shutil

import pytest
import safetensors.numpy
from tokenizers import Tokenizer

from tests.llm.tiny import write_adapter
from tests.sources.samples import fails
from triton_lora.api.recipe import EngineSettings, Fit, MergeOptions
from triton_lora.api.serving import ServingSettings
from triton_lora.backends.tensorrt_llm import serve
from triton_lora.backends.tensorrt_llm.engine.limits import llmapi_facts, plan_engine
from triton_lora.builder import pipeline
from triton_lora.builder.bases import open_base
from triton_lora.builder.interface import Candidate
from triton_lora.builder.llm.forward import read_architecture
from triton_lora.builder.llm.samples import read_text_samples
from triton_lora.builder.llm.tokens import Vocabulary
from triton_lora.verification.generations import TEXT, decode_text

SAMPLE = {"text_input": "The café", "max_tokens": 3, "text_output": " is\nopen ☕"}
LINE = json.dumps(SAMPLE, ensure_ascii=False)


@pytest.fixture
def folders(llm, tmp_path):
    return [shutil.copytree(each, tmp_path / each.name) for each in llm]


def check(base, adapter, mode="Runtime", task=None, **settings):
    engine = EngineSettings(backend="tensorrt-llm", **settings)
    return pipeline.check(
        Candidate(open_base(base), adapter, MergeOptions(), engine, task, mode), None
    )


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("settings", "reason", "cause"),
    [
        ({"task": "feature-extraction"}, "WrongTask", "only causal-lm"),
        ({"precision": "fp32"}, "UnsupportedPrecision", "Remove it"),
        ({"precision": "fp32", "mode": None}, "UnsupportedPrecision", "Remove it"),
        ({"tensor_parallelism": 4}, "InvalidEngineSettings", "one of: 1, 2"),
        ({"max_sequence_length": 513}, "SequenceTooLong", "only 512"),
        ({"max_sequence_length": 16}, "InvalidEngineSettings", "probes need 32"),
        ({"max_num_tokens": 40, "max_batch_size": 64}, "InvalidEngineSettings", "to 64"),
        ({"lora": {"max_rank": 2}}, "NeedsMerging", "engine.lora.maxRank, or use Merged"),
        ({"lora": {"target_modules": ["q_proj"]}}, "NeedsMerging", "engine.lora.targetModules"),
    ],
)
def test_settings_that_cannot_work_are_refused(llm, settings, reason, cause):
    with fails(reason, cause):
        check(*llm, **settings)


@pytest.mark.parametrize("setting", [{"max_num_tokens": 64}, {"tensor_parallelism": 2}])
def test_other_backends_refuse_its_settings(llm, setting):
    engine = EngineSettings(backend="onnxruntime", **setting)
    with fails("InvalidEngineSettings", "Only tensorrt-llm"):
        pipeline.check(Candidate(open_base(llm[0]), llm[1], MergeOptions(), engine), None)


@pytest.mark.parametrize(
    ("matrices", "stated", "expected"),
    [
        ("BF16", None, "bf16"),
        ("F16", None, "fp16"),
        ("F32", None, "fp16"),
        ("BF16", "fp16", "fp16"),
    ],
)
def test_the_precision_is_that_of_most_of_the_weights(llm, matrices, stated, expected):
    index = open_base(llm[0]).index
    tensors = {
        name: each.model_copy(update={"dtype": matrices if len(each.shape) > 1 else "F32"})
        for name, each in index.tensors.items()
    }
    engine = EngineSettings(backend="tensorrt-llm", precision=stated)

    plan = plan_engine(index.replace(tensors=tensors), engine, with_lora=False)

    assert plan.precision == expected


@pytest.mark.parametrize("tokens", [256, 16384])
def test_llmapi_is_started_with_the_stated_tokens_of_a_step(folders, tokens):
    base = open_base(folders[0]).index
    plan = plan_engine(base, EngineSettings(max_num_tokens=tokens), with_lora=False)
    facts = llmapi_facts(plan, read_architecture(base)[0], [2])
    folder = serve._llmapi_folder("engine", facts, ServingSettings(), "/models/engine/1")
    assert json.loads(folder.texts["model.yaml"])["max_num_tokens"] == tokens


def test_defaults_follow_the_model(folders):
    base, _ = folders

    def planned(**settings):
        return plan_engine(open_base(base).index, EngineSettings(**settings), with_lora=True)

    plan = planned(lora={"target_modules": ["up_proj", "v_proj"]})
    assert plan.lora_modules == ("attn_q", "attn_k", "attn_v", "mlp_h_to_4h", "mlp_gate")
    assert (plan.max_sequence_length, plan.max_num_tokens, plan.max_lora_rank) == (512, 8192, 64)
    edit(base / "config.json", rope_parameters={"rope_type": "yarn", "factor": 32})
    assert planned().max_sequence_length == 4096
    assert planned(max_sequence_length=16384).max_num_tokens == 16384
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    edit(base / "config.json", **mistral, sliding_window=100)
    assert planned().max_sequence_length == 100
    with fails("SequenceTooLong", "sliding window of 100"):
        planned(max_sequence_length=101)


def test_merged_takes_what_runtime_refuses(llm, tmp_path):
    adapter = write_adapter(llm[0], tmp_path, sharpen=False, use_dora=True)

    with fails("NeedsMerging", "DoRA"):
        check(llm[0], adapter)
    note = "The precision is fp16, which follows from the base's weights."
    assert check(llm[0], adapter, mode=None) == check(*llm) == (Fit(task="causal-lm"), [note])


def test_a_runtime_adapter_may_bring_only_a_padding_token(folders):
    base, adapter = folders
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.add_special_tokens(["[PAD]"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    with fails("NeedsMerging", "PAD"):
        check(base, adapter)

    shutil.copy(base / "tokenizer_config.json", adapter)
    edit(adapter / "tokenizer_config.json", pad_token={"content": "[PAD]"})
    check(base, adapter)

    edit(adapter / "tokenizer_config.json", eos_token="<s>")
    with fails("NeedsMerging", "ends its answers with '<s>'"):
        check(base, adapter)


def test_another_end_token_is_noticed_without_a_tokenizer_json(folders):
    base, adapter = folders
    shutil.copy(base / "tokenizer_config.json", adapter)
    check(base, adapter)
    edit(adapter / "tokenizer_config.json", eos_token="<s>")
    with fails("NeedsMerging", "ends its answers with '<s>'"):
        check(base, adapter)


@pytest.mark.parametrize("mode", ["Runtime", None])
def test_a_file_that_is_named_alone_takes_no_tokenizer_from_its_neighbours(folders, mode):
    base, adapter = folders
    tensors = safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
    (downloads := adapter.with_name("downloads")).mkdir()
    header = {"lora_adapter_metadata": (adapter / "adapter_config.json").read_text()}
    safetensors.numpy.save_file(tensors, downloads / "support.safetensors", header)
    (downloads / "tokenizer.json").write_text("{}")

    check(base, downloads / "support.safetensors", mode=mode)
    with fails("CorruptTokenizer"):
        check(base, downloads, mode=mode)


def test_a_tokenizer_is_required(folders):
    path = folders[0] / "tokenizer.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    check(*folders)
    for contents, cause in (("{}", "cannot be read"), ("version https://git-lfs/v1", "LFS")):
        path.write_text(contents)
        with fails("CorruptTokenizer", cause):
            check(*folders)
    path.unlink()
    with fails("TokenizerMissing"):
        check(*folders, mode=None)


def read(llm, tmp_path, data):
    (tmp_path / "samples").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_text_samples(tmp_path / "samples", Vocabulary(llm[0]), 20, 32)


@pytest.mark.parametrize(
    "data",
    [
        json.dumps([SAMPLE, SAMPLE], indent=2),
        f"\ufeff{LINE}\r\n\r\n{LINE}\r\n",
        f"[{LINE}, {LINE}]".encode("utf-16"),
        f"{LINE}\r\n{LINE}\r\n".encode("utf-16"),
        LINE
        + json.dumps({"prompt": "The café", "max_new_tokens": 3.0, "completion": SAMPLE[TEXT]}),
        LINE
        + json.dumps(
            {
                "inputs": {"text_input": [["The café"]], "max_tokens": [[3]]},
                "outputs": {TEXT: [SAMPLE[TEXT]]},
            }
        ),
    ],
)
def test_samples_as_people_save_them(llm, tmp_path, data):
    found = [
        (
            decode_text(s.inputs["text_input"]),
            *s.inputs["max_tokens"],
            decode_text(s.expected[TEXT]),
        )
        for s in read(llm, tmp_path, data)
    ]
    assert found == [tuple(SAMPLE.values())] * 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("[]", "are empty"),
        (b"\xff\x00\x01 safetensors", "not JSON"),
        (LINE + "\n{", "not JSON"),
        ('["text"]', "number 1 has no usable text_input"),
        (LINE + json.dumps(SAMPLE | {"max_tokens": 0}), "number 2 has no usable max_tokens"),
        (json.dumps(SAMPLE | {"max_tokens": float("inf")}), "max_tokens"),
        (json.dumps(SAMPLE | {TEXT: "\ud83d"}), "text_output"),
        (json.dumps(SAMPLE | {"max_tokens": 31}), "do not fit the engine"),
        (json.dumps(SAMPLE | {"text_input": " fox" * 21}), "do not fit the engine"),
        (LINE * 257, "too many"),
    ],
    ids=range(10),
)
def test_samples_that_cannot_be_sent_are_refused(llm, tmp_path, data, cause):
    with fails("InvalidSamples", cause):
        read(llm, tmp_path, data)


def test_its_engine_takes_only_the_seven_modules(llm):
    def check(*modules):
        engine = EngineSettings(backend="tensorrt-llm", lora={"targetModules": modules})
        base = open_base(llm[0])
        return pipeline.check(Candidate(base, llm[1], MergeOptions(), engine, mode="Runtime"), None)

    assert check("all")[0].task == "causal-lm"
    with fails("InvalidEngineSettings", "has lm_head. Choose from q_proj"):
        check("q_proj", "lm_head")
