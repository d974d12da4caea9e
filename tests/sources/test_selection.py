from contextlib import suppress
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sources.samples import ADAPTER, BASE, CLUTTER, as_json, fails, read, under, write, zipped
from triton_lora.api.recipe import Component
from triton_lora.errors import Refusal
from triton_lora.lora.layouts.folders import find_adapter
from triton_lora.sources import local_copy
from triton_lora.sources.selection import choose
from triton_lora.sources.tree import Tree


@pytest.fixture
def chosen(get, tmp_path):
    """Each file holds its own name, so the result maps stable names to the source's names."""

    def run(kind, names, indexes=None):
        indexes = {name: as_json(index) for name, index in (indexes or {}).items()}
        source = write(tmp_path / "source", {name: name.encode() for name in names} | indexes)
        return {name: data.decode() for name, data in read(get(source, kind).path).items()}

    return run


@pytest.mark.parametrize(
    ("names", "weights"),
    [
        ([*ADAPTER, *under("checkpoint-9", ADAPTER)], "adapter_model.safetensors"),
        (
            [*under("checkpoint-9", ADAPTER), *under("checkpoint-10", ADAPTER), *CLUTTER],
            "checkpoint-10/adapter_model.safetensors",
        ),
        (["lora.safetensors", "lora.bin", "sample.png"], "lora.safetensors"),
        ([*ADAPTER, "pytorch_model.bin"], "adapter_model.safetensors"),
        ([*under("final", ADAPTER), "checkpoint_9/a.bin"], "final/adapter_model.safetensors"),
        (["pytorch_lora_weights.safetensors", "emb.pt"], "pytorch_lora_weights.safetensors"),
        (["style-000001.safetensors", "style.safetensors"], "style.safetensors"),
        (["style.safetensors", "style_emb.safetensors"], "style.safetensors"),
        (["0000100_adapters.safetensors", "adapters.safetensors"], "adapters.safetensors"),
        (["product_emb.safetensors"], "product_emb.safetensors"),
        (["learned_embeds.bin", "checkpoint-5/a.safetensors"], "checkpoint-5/a.safetensors"),
        (["a.safetensors", "sampler.bin", "optimizer_state.pt"], "a.safetensors"),
        (["scheduler_bot.safetensors", *under("old", ADAPTER)], "scheduler_bot.safetensors"),
    ],
)
def test_an_adapter_is_found_in_a_trainers_output(chosen, tmp_path, names, weights):
    assert chosen("adapter", names)["adapter_model.safetensors"] == weights
    # A local folder is merged in place, so the merge must read the file that the digest covers.
    assert [file.weights for file in find_adapter(tmp_path / "source")] == [
        tmp_path / "source" / weights
    ]


@pytest.mark.parametrize("components", [["unet"], get_args(Component)])
def test_an_adapter_keeps_the_folder_of_each_component(chosen, components):
    names = [f"{component}/{name}" for component in components for name in ADAPTER]
    files = chosen("adapter", [f"out/checkpoint-{n}/{name}" for n in (1, 2) for name in names])
    assert files == {name: f"out/checkpoint-2/{name}" for name in names}


@pytest.mark.parametrize("save", ["checkpoint-5", "style"])
def test_each_component_may_have_saves_of_its_own(chosen, save):
    parts = [(component, name) for component in ("text_encoder", "unet") for name in ADAPTER]
    wanted = {f"{component}/{name}": f"{component}/{save}/{name}" for component, name in parts}
    assert chosen("adapter", [*wanted.values(), *under("unet/checkpoint-1", ADAPTER)]) == wanted


FOLDERS = ["run", "checkpoint-1", "checkpoint-2", "epoch_2", "unet", "text_encoder", "__MACOSX"]
FILES = ["adapter_model.safetensors", "style.safetensors", "optimizer.pt"]
PATHS = st.builds(
    lambda folders, name: "/".join([*folders, name]),
    st.lists(st.sampled_from(FOLDERS), max_size=3),
    st.sampled_from(FILES),
)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.sets(PATHS, min_size=1, max_size=4))
def test_a_job_and_a_local_command_read_the_same_weights_or_both_refuse(tmp_path_factory, names):
    top = write(tmp_path_factory.mktemp("source"), dict.fromkeys(names, b"1"))
    in_a_job = locally = None
    with suppress(Refusal):
        choice = choose(Tree(dict.fromkeys(names, 1), top.joinpath, "source"), None, "adapter")
        weights = (stable for stable in choice if stable.endswith(FILES[0]))
        in_a_job = {(top / choice[each], each.rpartition("/")[0] or None) for each in weights}
    with suppress(Refusal):
        locally = set(find_adapter(top))
    assert locally == in_a_job


def test_a_checkpoint_without_weights_is_passed_over(chosen):
    names = under("run/checkpoint-9", ADAPTER)
    assert set(chosen("adapter", [*names, "run/checkpoint-10/optimizer.pt"]).values()) == set(names)


def test_an_adapter_brings_its_tokenizer_and_its_label_names(chosen):
    names = {*ADAPTER, "tokenizer.json", "added_tokens.json", "config.json"}
    assert set(chosen("adapter", [*names, "README.md"])) == names


def test_a_name_that_starts_like_a_trainers_state_is_still_an_adapter(tmp_path):
    folder = write(tmp_path, {"optimizer-tips.safetensors": b"1", "legal.safetensors": b"2"})
    with fails("AmbiguousAdapter", "optimizer-tips"):
        find_adapter(folder)


def test_a_folder_stands_for_its_archive_beside_a_trainers_state(get, tmp_path):
    folder = write(tmp_path / "source", {"a.zip": zipped(ADAPTER), "training_args.bin": b"1"})
    with local_copy(str(folder), kind="adapter") as local:
        assert read(local.path) == read(get(folder).path) == ADAPTER


def test_an_engine_is_not_passed_over_for_an_archive_beside_it(get, tmp_path):
    engine = {"config.json": b'{"build_config": {}}', "tokenizer.json": b"{}"}
    backup = zipped(engine | {"rank0.engine": b"old"})
    folder = write(tmp_path / "source", engine | {"rank0.engine": b"new", "v1.zip": backup})
    assert read(get(folder, "base").path)["engine/rank0.engine"] == b"new"


@pytest.mark.parametrize(
    ("kind", "names", "reason", "message"),
    [
        ("adapter", ["a.safetensors", "b.pt"], "SourceAmbiguous", "'a.safetensors', 'b.pt'"),
        ("samples", ["samples.json", "old.tar.gz"], "SourceAmbiguous", "'old.tar.gz', 'samples"),
        ("adapter", ["v1/a.bin", "v2/a.bin"], "SourceAmbiguous", "'v1/', 'v2/'"),
        ("adapter", ["a/checkpoint-1/x.pt", "b/checkpoint-2/x.pt"], "SourceAmbiguous", "a/check"),
        ("adapter", [*ADAPTER, *under("unet", ADAPTER)], "SourceAmbiguous", "'unet/adapter_"),
        ("adapter", ["adapter_config.json"], "SourceIncomplete", "no adapter weights"),
        ("base", ["unet/config.json", "vae/config.json"], "SourceAmbiguous", "'unet/', 'vae/'"),
        ("base", ["config.json", "tf_model.h5"], "SourceIncomplete", "tf_model.h5"),
        ("base", ["model.safetensors"], "SourceIncomplete", "no config.json"),
        ("base", ["model_index.json"], "CorruptSource", "not valid JSON"),
    ],
)
def test_a_refusal_says_what_was_found(chosen, kind, names, reason, message):
    with fails(reason, message):
        chosen(kind, names)


def test_a_single_file_is_not_a_base(get, tmp_path):
    with fails("SourceIncomplete", "name the folder"):
        get(write(tmp_path, BASE) / "model.safetensors", "base")


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (
            ["model.safetensors", "model.fp16.safetensors", "pytorch_model.bin"],
            {"model.safetensors": "model.safetensors"},
        ),
        (
            ["model.fp16.safetensors", "pytorch_model.fp16.bin"],
            {"model.safetensors": "model.fp16.safetensors"},
        ),
        (
            ["model.fp16.safetensors", "pytorch_model.bin"],
            {"pytorch_model.bin": "pytorch_model.bin"},
        ),
    ],
)
def test_a_base_has_one_set_of_weights(chosen, weights, expected):
    others = ["tf_model.h5", "flax_model.msgpack", "onnx/config.json", "openvino_model.bin", "a.py"]
    files = chosen("base", ["config.json", *weights, *others])
    assert files == {"config.json": "config.json"} | expected


@pytest.mark.parametrize("variant", ["", ".fp16"])
def test_the_index_says_which_shards_count(chosen, variant):
    index = f"model.safetensors.index{variant}.json"
    shards = [f"model{variant}-0000{n}-of-00002.safetensors" for n in (1, 2)]
    names = ["config.json", *shards, "model-00001-of-00003.safetensors", "consolidated.safetensors"]
    files = chosen("base", names, {index: {"weight_map": dict(enumerate(shards))}})
    assert set(files) == {"config.json", index, *shards}


@pytest.mark.parametrize(
    ("weight_map", "reason"),
    [
        ({"a": "missing.safetensors"}, "SourceIncomplete"),
        ({"a": "../outside.safetensors"}, "CorruptSource"),
        ({"a": ["a list"]}, "CorruptSource"),
        (None, "CorruptSource"),
    ],
)
def test_a_bad_index_is_refused(chosen, weight_map, reason):
    with fails(reason, "index.json"):
        chosen(
            "base", ["config.json"], {"model.safetensors.index.json": {"weight_map": weight_map}}
        )


def test_a_pipeline_brings_the_components_that_it_uses(chosen):
    wanted = [
        "unet/config.json",
        "unet/diffusion_pytorch_model.safetensors",
        "scheduler/scheduler_config.json",
        "tokenizer/merges.txt",
    ]
    others = ["whole.ckpt", "unet/model.onnx", *under("safety_checker", BASE), *under("old", BASE)]
    index = {name: ["library", "Class"] for name in ("unet", "scheduler", "tokenizer", "..")}
    index |= {"safety_checker": [None, None], "_class_name": "StableDiffusionPipeline"}
    files = chosen("base", wanted + others, {"model_index.json": index})
    assert set(files) == {"model_index.json", *wanted}


def test_only_the_chosen_files_count_against_the_byte_limit(get, tmp_path, small_limits):
    source = write(tmp_path / "source", ADAPTER | {"optimizer.pt": bytes(6000)})
    assert read(get(source).path) == ADAPTER
    with fails("SourceTooLarge", "MiB"):
        get(write(source, {"tokenizer.json": bytes(6000)}))


def test_every_file_counts_against_the_file_limit(chosen, small_limits):
    with fails("SourceTooLarge", "20 files"):
        chosen("adapter", [*ADAPTER, *map(str, range(20))])


@pytest.mark.parametrize(("kind", "model"), [("adapter", ADAPTER), ("base", BASE)])
def test_the_modules_of_sentence_transformers_come_under_their_own_names(chosen, kind, model):
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]
    own = [
        "config_sentence_transformers.json",
        "sentence_bert_config.json",
        "1_Pooling/config.json",
        "2_Dense/config.json",
        "2_Dense/model.safetensors",
    ]
    names = [f"out/{name}" for name in (*model, *own, "2_Dense/pytorch_model.bin", "eval/a.json")]
    files = chosen(kind, names, {"out/modules.json": modules})
    assert files.pop("modules.json") == as_json(modules).decode()
    assert files == {name: f"out/{name}" for name in (*model, *own)}


@pytest.mark.parametrize("modules", [{"path": ""}, [{}], [{"path": "../other"}], [{"path": 1}]])
def test_a_damaged_list_of_modules_is_refused(chosen, modules):
    with fails("CorruptSource", "modules.json"):
        chosen("base", BASE, {"modules.json": modules})
