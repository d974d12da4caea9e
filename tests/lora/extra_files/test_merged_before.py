"""An adapter is not applied to a base that holds it already."""

import shutil
from contextlib import nullcontext

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.lora.models import TOLERANCE, answer, error_of, load, merge, merge_error, tiny, train
from tests.sources.samples import fails
from triton_lora.api.recipe import MergeOptions
from triton_lora.lora.base.checkpoint import BaseIndex, read_base_index
from triton_lora.lora.plan import plan_merge
from triton_lora.sources import Access, fetch


def use_result_as_base(folder):
    shutil.rmtree(folder / "base")
    (folder / "out").rename(folder / "base")


def test_a_second_adapter_stacks_and_the_first_is_refused_in_any_format(llama, tmp_path):
    model, _ = llama
    merge(tmp_path)
    use_result_as_base(tmp_path)
    once = load(type(model), tmp_path / "base")
    second = train(once, target_modules=["q_proj", "v_proj"])
    second.save_pretrained(tmp_path / "second")

    merge(tmp_path, "second")

    twice = load(type(model), tmp_path / "out")
    assert error_of(answer(twice), answer(second), answer(once)) < TOLERANCE
    use_result_as_base(tmp_path)
    weights = tmp_path / "adapter/adapter_model.safetensors"
    torch.save(load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    for adapter in ("adapter", "second"):
        with fails("AlreadyMerged", "twice"):
            merge(tmp_path, adapter)


def test_a_negative_scale_takes_an_adapter_out_again(llama, tmp_path):
    model, adapted = llama
    merge(tmp_path)
    use_result_as_base(tmp_path)

    merge(tmp_path, scale=-1)

    restored = load(type(model), tmp_path / "out")
    assert error_of(answer(restored), answer(model), answer(adapted)) < TOLERANCE
    use_result_as_base(tmp_path)
    assert merge_error(tmp_path, model, adapted) < TOLERANCE


@pytest.mark.parametrize(
    ("scales", "is_held"), [((0.5, -0.5), False), ((1, -0.5), True), ((1, -0.7, -0.3), False)]
)
def test_the_record_stays_while_some_of_the_adapter_does(scales, is_held, llama, tmp_path):
    for scale in scales:
        merge(tmp_path, scale=scale)
        use_result_as_base(tmp_path)

    with fails("AlreadyMerged") if is_held else nullcontext():
        merge(tmp_path)


def test_a_negative_scale_does_not_take_dora_out(llama, tmp_path):
    train(llama[0], use_dora=True).save_pretrained(tmp_path / "adapter")
    for scale in (1, -1):
        merge(tmp_path, scale=scale)
        use_result_as_base(tmp_path)

    with fails("AlreadyMerged"):
        merge(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("LlamaForCausalLM", {"use_dora": True}),
        ("GPT2LMHeadModel", {}),
        ("MixtralForCausalLM", {"target_parameters": ["experts.down_proj"]}),
    ],
)
def test_a_trainers_merged_folder_with_its_adapter_is_refused(class_name, settings, tmp_path):
    adapted = train(tiny(class_name), **settings)
    for name in ("base", "adapter"):
        adapted.save_pretrained(tmp_path / name)
    adapted.merge_and_unload().save_pretrained(tmp_path / "base")
    fetched = fetch(str(tmp_path / "base"), tmp_path / "fetched", kind="base", access=Access())
    stored = BaseIndex.model_validate_json(read_base_index(fetched.path).model_dump_json())

    with fails("AlreadyMerged", "lies in the base's folder"):
        merge(tmp_path)
    with fails("AlreadyMerged", "lies in the base's folder"):
        plan_merge(tmp_path / "adapter", stored, MergeOptions())


def test_another_adapter_in_the_bases_folder_is_not_applied(llama, tmp_path):
    model, adapted = llama
    other = train(model, target_modules=["q_proj", "v_proj"])
    other.save_pretrained(tmp_path / "base")

    merge(tmp_path)

    merged = load(type(model), tmp_path / "out")
    assert not isinstance(merged.model.layers[0].self_attn.q_proj, peft.tuners.lora.Linear)
    assert error_of(answer(merged), answer(adapted), answer(model)) < TOLERANCE
