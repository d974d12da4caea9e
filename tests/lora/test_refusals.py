"""What cannot be merged rightly is refused, with the cause and the first tensor at fault."""

import json
import re

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.lora.models import VOCABULARY, merge, tiny, train
from triton_lora.api.recipe import MergeOptions
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex, read_base_index
from triton_lora.lora.plan import plan_merge

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROOT = "base_model.model."
QUERY = f"{ROOT}model.layers.1.self_attn.q_proj"
DOWN, UP = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"


def refusal_of(folder, **options):
    with pytest.raises(Refusal) as caught:
        merge(folder, **options)
    assert not (folder / "out").exists()
    return f"{caught.value.reason}: {caught.value.message}"


def edit_json(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({UP: None}, rf"CorruptAdapter: {DOWN} lacks its partner"),
        ({UP: torch.ones(16, 2)}, rf"CorruptAdapter: {UP} .* cannot be multiplied"),
        ({UP: torch.ones(0)}, rf"CorruptAdapter: {UP} is empty.*ZeRO-3"),
        ({UP: torch.full((16, 3), torch.inf)}, rf"CorruptAdapter: {UP} is not finite"),
        ({UP: torch.ones(16, 3, dtype=torch.int8)}, rf"UnsupportedAdapter: {UP} is stored as I8"),
        ({UP: torch.ones(20, 3)}, r"AdapterMismatch: .* shape \[20, 16\].* shape \[16, 16\]"),
        ({UP: None, DOWN: None}, r"AdapterMismatch: .*layers\.1\.self_attn\.q_proj.* fewer layers"),
        ({f"{QUERY}.lora_A.other.weight": torch.ones(3, 16)}, "AmbiguousAdapter: .* same place"),
        ({f"{QUERY}.lora_E": torch.ones(3, 1)}, rf"UnsupportedAdapter: {QUERY}\.lora_E"),
        ({f"{QUERY}.lokr_w1": torch.ones(2, 2)}, "CorruptAdapter: .* lacks its partner"),
        ({f"{QUERY}.lora_B.bias": torch.ones(16)}, "UnsupportedAdapter: .* without lora_bias"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(9)}, "AdapterMismatch: .*magnitude"),
        ({f"{ROOT}model.norm.weight": torch.ones(9)}, r"AdapterMismatch: .*model\.norm\.weight"),
        (
            {f"{ROOT}model.nrom.modules_to_save.default.weight": torch.ones(16)},
            r"AdapterMismatch: .*model\.nrom.* matches no",
        ),
        ({f"{ROOT}v_gate.weight": torch.ones(9)}, r"AdapterMismatch: .*v_gate\.weight matches no"),
        (
            {f"{ROOT}model.embed_tokens.weight": torch.ones(VOCABULARY + 1, 16)},
            r"AdapterMismatch: .*lm_head\.weight.* same number of rows",
        ),
        (
            {
                DOWN.replace("model.layers", "layers"): torch.ones(3, 16),
                UP.replace("model.layers", "layers"): torch.ones(16, 3),
            },
            "AmbiguousAdapter: .* second tensor",
        ),
    ],
)
def test_faulty_tensors(changes, expected, llama, tmp_path):
    edit_tensors(tmp_path / "adapter/adapter_model.safetensors", changes)

    assert re.match(expected, refusal_of(tmp_path))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"peft_type": "ADALORA"}, "UnsupportedAdapter: .*ADALORA"),
        ({"init_lora_weights": "olora"}, "UnsupportedAdapter: .*olora.* plain LoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "UnsupportedAdapter: .* architecture"),
        ({"alora_invocation_tokens": [5]}, "UnsupportedAdapter: .* trigger tokens"),
        ({"use_tomorrows_variant": True}, "UnsupportedAdapter: .* use_tomorrows_variant"),
        ({"r": 8}, "CorruptAdapter: .* has rank 3, and the config says 8"),
        ({"use_dora": True}, "CorruptAdapter: .* no DoRA magnitude"),
        ({"use_rslora": "false"}, "CorruptAdapter: .* use_rslora: 'false'"),
        ({"lora_alpha": float("nan")}, "CorruptAdapter: .* lora_alpha"),
        ({"alpha_pattern": {"q_proj(": 1}}, "CorruptAdapter: .* not a regular expression"),
        ({"task_type": "SEQ_CLS"}, "AdapterMismatch: .* neither the base nor the adapter"),
        ({"lora_alpha": 0}, "AdapterHasNoEffect"),
    ],
)
def test_faulty_config(changes, expected, llama, tmp_path):
    edit_json(tmp_path / "adapter/adapter_config.json", changes)

    assert re.match(expected, refusal_of(tmp_path))


def test_field_of_another_tool_is_reported_and_not_refused(llama, tmp_path):
    edit_json(tmp_path / "adapter/adapter_config.json", {"trained_by": "someone"})

    assert "trained_by" in merge(tmp_path).notes[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"scale": 0}, "AdapterHasNoEffect"), ({"alpha": 4}, "InvalidOptions: .* its own alpha")],
)
def test_options_that_make_no_sense(options, expected, llama, tmp_path):
    assert re.match(expected, refusal_of(tmp_path, **options))


def test_untrained_adapter_changes_nothing_although_it_saved_the_embedding(tmp_path):
    model = tiny("LlamaForCausalLM")
    model.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["embed_tokens", "q_proj"])
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter")

    assert refusal_of(tmp_path).startswith("AdapterHasNoEffect")


def test_adapter_of_a_deeper_model(tmp_path):
    tiny("LlamaForCausalLM").save_pretrained(tmp_path / "base")
    train(tiny("LlamaForCausalLM", num_hidden_layers=3)).save_pretrained(tmp_path / "adapter")

    assert re.match(r"AdapterMismatch: .*layers\.2\..* matches no tensor", refusal_of(tmp_path))


def test_overflow_in_the_last_layer_leaves_nothing_behind(llama, tmp_path):
    llama[0].half().save_pretrained(tmp_path / "base")
    edit_tensors(tmp_path / "adapter/adapter_model.safetensors", {UP: torch.full((16, 3), 1e7)})

    assert re.match(r"NonFiniteWeights: .*layers\.1.* in F16", refusal_of(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (
            lambda base: edit_json(base / "config.json", {"quantization_config": {"bits": 4}}),
            "UnsupportedBase: The base is quantised",
        ),
        (
            lambda base: edit_tensors(
                base / "model.safetensors", {"lm_head.weight": torch.ones(2, dtype=torch.uint8)}
            ),
            r"UnsupportedBase: The base is quantised: lm_head\.weight",
        ),
        (
            lambda base: (base / "model.safetensors").write_text("version https://git-lfs.example"),
            "CorruptBase: .* Git LFS pointer",
        ),
        (lambda base: (base / "model.safetensors").unlink(), "UnsupportedBase: .* no weights"),
        (lambda base: (base / "config.json").unlink(), "UnsupportedBase: .* no config"),
    ],
)
def test_unusable_base(spoil, expected, llama, tmp_path):
    spoil(tmp_path / "base")

    assert re.match(expected, refusal_of(tmp_path))


def test_index_of_shards_cannot_point_outside_the_base(llama, tmp_path):
    (tmp_path / "base/model.safetensors").rename(tmp_path / "elsewhere.safetensors")
    index = {"weight_map": {"lm_head.weight": "../elsewhere.safetensors"}}
    (tmp_path / "base/model.safetensors.index.json").write_text(json.dumps(index))

    assert re.match("CorruptBase: .* files beside it", refusal_of(tmp_path))


def test_pipeline_is_not_one_component(llama, tmp_path):
    (tmp_path / "model_index.json").write_text("{}")

    with pytest.raises(Refusal, match="Name one subfolder of it: base"):
        read_base_index(tmp_path)


def test_stored_index_is_enough_to_plan(llama, tmp_path):
    stored = json.dumps(read_base_index(tmp_path / "base").to_json())
    (tmp_path / "base/model.safetensors").unlink()

    plan = plan_merge(tmp_path / "adapter", BaseIndex.model_validate_json(stored), MergeOptions())

    assert [update.delta.rank for update in plan.updates] == [3] * 4


def test_a_pattern_that_backtracks_for_ever_is_refused(llama, tmp_path):
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"alpha_pattern": {"(.|..|.)*\\d{9}": 2}})
    )

    with pytest.raises(Refusal, match="cannot be matched"):
        merge(tmp_path)
