"""`triton-lora pack`: its rows are PEFT's deltas, and it refuses what the runtime gets wrong."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from tests.backends.tensorrt_llm.engines import ALL_MODULES, MISSING, write_engine
from tests.lora.models import VOCABULARY, overridden, tiny, train
from tests.sources.samples import fails, read
from triton_lora.cli.main import app

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PACK = ["pack", "--base", "base", "--adapter", "adapter", "--out", "out"]
# As NVIDIA's converter numbers them.
NAMES = {0: "qkv", 1: "q", 2: "k", 3: "v", 4: "o", 5: "gate", 6: "down", 7: "up"}
TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def save(class_name="LlamaForCausalLM", sizes=None, **lora):
    model = tiny(class_name, **sizes or {})
    model.save_pretrained("base")
    adapted = train(model, **{"target_modules": "all-linear"} | lora)
    adapted.save_pretrained("adapter")
    return adapted


def engine(ranks=1, **changes):
    return str(write_engine(Path("base"), Path("built"), ranks, **changes))


def task_id(*options):
    return int(run(*overridden(PACK, *options)).stdout.rpartition("Task id: ")[2])


def assert_rows_are_pefts(adapted, dtype="float16", scale=1.0):
    """Reads the files as the runtime does, and leaves no module of the adapter out."""
    (weights,) = np.load("out/model.lora_weights.npy").view(TYPES[dtype]).astype(np.float32)
    (config,) = np.load("out/model.lora_config.npy")
    assert (config.dtype, config.shape) == (np.int32, (len(weights), 3))
    modules = {
        (name.split(".")[-3], name.split(".")[-1]): module
        for name, module in adapted.named_modules()
        if isinstance(module, peft.tuners.lora.LoraLayer)
    }
    for row, (module_id, layer, rank) in zip(weights, config, strict=True):
        module = modules.pop((str(layer), f"{NAMES[module_id]}_proj"))
        expected = scale * module.get_delta_weight("default").detach().numpy()
        outputs, inputs = expected.shape
        down, up, padding = np.split(row, [rank * inputs, rank * (inputs + outputs)])
        found = up.reshape(outputs, rank) @ down.reshape(rank, inputs)
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        assert error < 2 * float(ml_dtypes.finfo(TYPES[dtype]).eps)
        assert not padding.any()
    assert not modules


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_each_family_in_each_type(family, dtype):
    adapted = save(f"{family}ForCausalLM")

    run(*PACK, "--dtype", dtype)

    assert_rows_are_pefts(adapted, dtype)


def test_the_type_follows_the_base_and_is_never_float32():
    adapted = save()
    tiny("LlamaForCausalLM").bfloat16().save_pretrained("base")
    for options in (["--dtype", "float32"], ["--base", engine(dtype="float32")]):
        with fails("UnsupportedPrecision", "batch with two adapters"):
            run(*overridden(PACK, *options))

    run(*PACK)

    assert_rows_are_pefts(adapted, "bfloat16")


PATTERNS = {
    "rank_pattern": {"v_proj": 5, r"layers\.1\..*\.(gate|down)_proj": 1},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 40, "q_proj": 2, "up_proj": 0.5},
}


@pytest.mark.parametrize(
    ("lora", "scale"),
    [
        ({"use_rslora": True}, 1),
        (PATTERNS, 1),
        (PATTERNS | {"use_rslora": True}, -0.7),
        ({"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]}, 2.5),
    ],
)
def test_each_module_has_its_own_scale(lora, scale):
    adapted = save(**lora)

    run(*PACK, "--scale", str(scale))

    assert_rows_are_pefts(adapted, "float16", scale)


def test_an_alpha_that_was_lost_can_be_given():
    adapted = save()
    os.remove("adapter/adapter_config.json")
    with fails("CorruptAdapter", "give alpha"):
        run(*PACK)

    run(*PACK, "--alpha", "7")

    assert_rows_are_pefts(adapted)


def test_a_fused_qkv_is_one_row_and_comes_with_a_warning():
    adapted = save("Phi3ForCausalLM", target_modules=["qkv_proj", "down_proj"])

    assert "one GPU" in run(*PACK).stderr
    assert_rows_are_pefts(adapted)


@pytest.mark.parametrize("is_tied", [False, True])
def test_saved_embeddings_that_were_not_trained_are_left_out(is_tied):
    adapted = save(sizes={"tie_word_embeddings": is_tied})
    adapted.save_pretrained("adapter", save_embedding_layers=True)

    run(*PACK)

    assert_rows_are_pefts(adapted)


def test_the_task_id_follows_the_content_and_not_the_file():
    adapted = save()
    adapted.save_pretrained("pickled", safe_serialization=False)
    options = [[], ["--adapter", "pickled"], ["--scale", "1.01"], ["--dtype", "bf16"]]

    first, same, *others = (task_id(*each, "--out", str(n)) for n, each in enumerate(options))

    assert first == same
    assert len({first, *others}) == 3
    assert all(0 < each < 2**53 for each in (first, *others))


def test_it_needs_neither_torch_nor_tritons_client():
    adapted = save()
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'tritonclient', 'ml_dtypes']));"
        "from triton_lora.cli.main import main; main()"
    )

    said = subprocess.check_output([sys.executable, "-c", script, *PACK, "--dtype", "BF16"])

    assert re.fullmatch(rb"Wrote out, with 14 modules in bf16\.\nTask id: \d+\n", said)
    assert_rows_are_pefts(adapted, "bfloat16")


def refused(cause, *options, reason="NeedsMerging"):
    with fails(reason, cause) as caught:
        run(*overridden(PACK, *options))
    assert not Path("out").exists()
    assert reason != "NeedsMerging" or "use Merged" in caught.value.message


@pytest.mark.parametrize(
    ("family", "sizes", "lora", "cause"),
    [
        ("Llama", {}, {"use_dora": True}, "DoRA"),
        ("Llama", {}, {"target_modules": ["q_proj", "lm_head"]}, "changes lm_head"),
        ("Llama", {}, {"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ("Llama", {}, {"modules_to_save": ["lm_head"]}, "lm_head.weight with a trained copy"),
        ("Llama", {}, {"modules_to_save": ["norm"]}, "norm.weight with a trained copy"),
        ("Llama", {}, {"trainable_token_indices": [3]}, "some tokens' rows"),
        ("Llama", {}, {"r": 9}, "k_proj has rank 9, above its width of 8"),
        ("Qwen2", {}, {"target_modules": ["q_proj"], "lora_bias": True}, "adds to the bias"),
        ("Qwen2", {}, {"bias": "all"}, "a trained bias"),
        ("Qwen3", {"head_dim": 16}, {}, "o_proj takes 32 values"),
        ("Phi3", {}, {}, "gate_up_proj is fused"),
        (
            "Qwen2Moe",
            {},
            {"target_modules": ["shared_expert_gate"]},
            "mixture of experts",
        ),
        ("Nemotron", {}, {}, "up_proj has no gate_proj"),
        ("OPT", {}, {"target_modules": ["q_proj"]}, "not one of a layer's"),
    ],
)
def test_what_the_runtime_would_drop_or_misapply_needs_merging(family, sizes, lora, cause):
    save(f"{family}ForCausalLM", sizes, **lora)

    refused(cause)
    assert run("merge", *PACK[1:]).exit_code == 0


def test_a_grown_vocabulary_needs_merging():
    save()
    grown = tiny("LlamaForCausalLM", vocab_size=VOCABULARY + 2)
    train(grown).save_pretrained("adapter", save_embedding_layers=True)

    refused("size of the vocabulary")


def test_loha_needs_merging():
    save()
    shapes = {"w1_a": (16, 2), "w1_b": (2, 16), "w2_a": (16, 2), "w2_b": (2, 16)}
    key = "lycoris_model_layers_0_self_attn_q_proj.hada_"
    save_file({key + name: torch.ones(shape) for name, shape in shapes.items()}, "loha")

    refused("LoHa", "--adapter", "loha")


def test_a_factor_that_overflows_fits_a_wider_type():
    adapted = save(lora_alpha=10**7)

    refused("overflows fp16")
    run(*PACK, "--dtype", "bf16")
    assert_rows_are_pefts(adapted, "bfloat16")


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_an_engine_gives_the_bytes_that_its_model_does(family):
    save(f"{family}ForCausalLM")

    assert task_id("--base", engine()) == task_id("--dtype", "bf16", "--out", "from-model")
    assert read(Path("out")) == read(Path("from-model"))


def without(module):
    return {"lora_target_modules": [each for each in ALL_MODULES if each != module]}


@pytest.mark.parametrize(
    ("changes", "reason", "cause"),
    [
        ({"tokens_per_block": MISSING}, "UnusableEngine", "lacks .*tokens_per_block"),
        ({"tokens_per_block": None}, "UnusableEngine", "tokens_per_block: None"),
        ({"lora_config": MISSING}, "UnusableEngine", "lacks .*lora_config"),
        ({"version": MISSING}, "UnusableEngine", "legacy"),
        ({"dtype": "int8"}, "UnusableEngine", "dtype: 'int8'"),
        ({"gpt_attention_plugin": None}, "UnusableEngine", "--gpt_attention_plugin"),
        ({"remove_input_padding": False}, "UnusableEngine", "--remove_input_padding"),
        ({"paged_kv_cache": False, "kv_cache_type": "CONTINUOUS"}, "UnusableEngine", "paged"),
        ({"pp_size": 2}, "UnusableEngine", "pp_size"),
        ({"tp_size": 2}, "UnusableEngine", "rank1.engine is missing"),
        ({"architecture": "GemmaForCausalLM"}, "UnsupportedBase", "Gemma"),
        ({"num_experts": 8}, "UnsupportedBase", "with experts"),
        ({"lora_plugin": None}, "EngineWithoutLora", "--lora_plugin"),
        ({"lora_target_modules": []}, "EngineWithoutLora", "--lora_target_modules"),
        ({"max_lora_rank": 2}, "NeedsMerging", "rank 3.* at most 2.*--max_lora_rank"),
        (without("attn_dense"), "NeedsMerging", "o_proj.* with attn_dense"),
        ({"ranks": 2, "tp_size": 2}, "NeedsMerging", "k_proj has 1 heads.* 2 GPUs"),
        ({"intermediate_size": 32}, "AdapterMismatch", r"\[16, 24\].*\[16, 32\]"),
        ({"num_key_value_heads": 2}, "AdapterMismatch", r"k_proj.*\[8, 16\]"),
        ({"num_hidden_layers": 1}, "AdapterMismatch", r"layers\.1\..* matches no"),
        ({"num_hidden_layers": 3}, "AdapterMismatch", r"layers\.2\..* fewer layers"),
    ],
)
def test_an_engine_that_could_not_load_or_take_the_adapter(changes, reason, cause):
    save(target_modules=[f"{name}_proj" for name in NAMES.values()])

    refused(cause, "--base", engine(**changes), reason=reason)


@pytest.mark.parametrize("modules", [["mlp_gate"], [*ALL_MODULES, "mlp_gate_up"]])
@pytest.mark.parametrize("is_fused", [True, False])
def test_a_fused_mlp_applies_its_two_modules_only_as_a_pair(modules, is_fused):
    adapted = save(target_modules=["up_proj"])
    built = engine(lora_target_modules=modules, use_fused_mlp=is_fused)

    if is_fused:
        refused("fused MLP would ignore", "--base", built)
    else:
        run(*overridden(PACK, "--base", built))
        assert_rows_are_pefts(adapted, "bfloat16")


def test_an_engine_has_no_weights_to_compare_a_saved_embedding_with():
    save().save_pretrained("adapter", save_embedding_layers=True)

    refused("replaces .* Hugging Face model as the base", "--base", engine())


def test_a_type_that_is_unknown_or_not_the_engines():
    save()

    refused("give float16, bfloat16 or float32", "--dtype", "int8", reason="InvalidOptions")
    refused("only its own type", "--base", engine(), "--dtype", "fp16", reason="InvalidOptions")


# Root ignores modes, so the child gives up the capabilities with which it does.
HELD_TO_MODES = """
import ctypes, os
from triton_lora.cli.main import main
header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
assert ctypes.CDLL(None).capset(header, none) == 0 and not os.access("volume", os.W_OK)
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="capabilities are Linux's")
def test_a_repository_on_a_read_only_volume_is_known_by_its_content():
    adapted = save()
    write_engine(Path("base"), Path("volume/anything/1"))
    Path("volume/anything/config.pbtxt").touch()
    for path in [Path("volume"), *Path("volume").rglob("*")]:
        path.chmod(0o555)
    command = [sys.executable, "-c", HELD_TO_MODES]

    report = json.loads(subprocess.check_output([*command, "inspect", "volume", "-o", "json"]))
    subprocess.check_call([*command, *overridden(PACK, "--base", "volume")])

    assert (report["kind"], report["engine"]["maxLoraRank"]) == ("repository", 8)
    assert_rows_are_pefts(adapted, "bfloat16")
