"""A config.json beside the adapter, whose settings training may have changed."""

import json

import peft
import pytest

from tests.lora.extra_files.both_ways import merge_both_ways, refusal_both_ways
from tests.lora.models import TOLERANCE, answer, error_of, load, tiny, train

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def write_config(folder, config, **changes):
    """Rope settings in the spelling of transformers 4 take the place of those of version 5."""
    if changes.keys() & {"rope_scaling", "rope_theta"}:
        config = {key: value for key, value in config.items() if key != "rope_parameters"}
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize("in_base", [{}, {"rope_theta": 10000.0, "rope_scaling": None}])
@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": LINEAR | {"rope_theta": 10000.0}},
        {"rope_parameters": YARN | {"rope_theta": 500.0}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}, "max_position_embeddings": 8192},
        {"rope_theta": 50.0},
    ],
)
def test_changed_positions_are_those_of_the_merged_model(in_base, changes, llama, tmp_path):
    model, unchanged = llama
    write_config(tmp_path / "base", model.config.to_dict(), **in_base)
    write_config(tmp_path / "adapter", model.config.to_dict(), **changes)
    config = type(model.config).from_json_file(tmp_path / "adapter/config.json")
    stretched = type(model).from_pretrained(tmp_path / "base", config=config)
    trained = peft.PeftModel.from_pretrained(stretched, tmp_path / "adapter")

    assert "from the config.json beside the adapter" in merge_both_ways(tmp_path)

    merged = load(type(model), tmp_path / "out")
    assert error_of(answer(merged), answer(trained), answer(unchanged)) < TOLERANCE
    assert merged.config.max_position_embeddings == config.max_position_embeddings


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": 10000, "rope_scaling": None},
        {"use_cache": False, "dtype": "bfloat16", "pad_token_id": 7, "attention_dropout": 0.1},
        {"transformers_version": "4.31.0", "unsloth_fixed": True, "pretraining_tp": 2},
    ],
)
def test_the_same_settings_in_other_words_change_nothing(changes, llama, tmp_path):
    write_config(tmp_path / "adapter", llama[0].config.to_dict(), **changes)

    assert merge_both_ways(tmp_path) == ""


def test_another_setting_that_changes_the_answers_is_taken_too(tmp_path):
    model = tiny("MistralForCausalLM")
    model.save_pretrained(tmp_path / "base")
    adapted = train(tiny("MistralForCausalLM", sliding_window=4), target_modules=["q_proj"])
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.config.save_pretrained(tmp_path / "adapter")

    assert "sliding_window" in merge_both_ways(tmp_path)

    merged = load(type(model), tmp_path / "out")
    assert error_of(answer(merged), answer(adapted), answer(model)) < TOLERANCE


@pytest.mark.parametrize("changes", [{"max_position_embeddings": 1024}, {"intermediate_size": 48}])
def test_a_config_that_needs_other_weights_is_refused(changes, tmp_path):
    model = tiny("BertModel")
    model.save_pretrained(tmp_path / "base")
    train(model).save_pretrained(tmp_path / "adapter")
    write_config(tmp_path / "adapter", model.config.to_dict(), **changes)

    refusal = refusal_both_ways(tmp_path)

    assert refusal.reason == "AdapterMismatch"
    assert next(iter(changes)) in refusal.message
