"""One engine with factors as an input, against the unmerged model of the library that trained."""

from dataclasses import replace
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from tests.builder.local_builds import Trained, assert_answers
from tests.builder.tiny_models import TEXT, TINY_MODELS, Sample, TinyModel, fields, text
from tests.lora.diffusion import kohya_keys, with_kohya
from triton_lora.api.recipe import MergeOptions
from triton_lora.errors import Refusal
from triton_lora.lora.stack import Entry
from triton_lora.verification.probes import judge

CLASSIFIER = TINY_MODELS["text-classification"]
ALL = {"targetModules": ["all"]}


def check(builds, trained, tolerance=1e-4, **settings):
    packed, engine = builds.runtime(trained, **settings)
    infer = builds.serve_runtime(packed, engine())
    assert_answers(infer, trained.sample, tolerance)
    assert judge(packed.probes, [infer(each.inputs) for each in packed.probes.requests]).conclusive
    return packed, engine()


def classifier(labels):
    load = partial(hf.AutoModelForSequenceClassification.from_pretrained, num_labels=labels)
    return replace(CLASSIFIER, load=load)


@pytest.mark.parametrize("name", TINY_MODELS)
def test_every_task_answers_as_its_library_and_has_the_merged_models_tensors(builds, name):
    trained = builds.train(name)
    packed, _ = check(builds, trained)

    assert packed.signature == builds.build(trained).signature


def test_half_precision_takes_half_factors(builds):
    packed, _ = check(builds, builds.train(CLASSIFIER), 1e-2, precision="fp16")

    assert packed.members["factors"].outputs[0].datatype == "FP16"


def test_one_batch_mixes_adapters_of_other_ranks_modules_and_label_counts(builds):
    adapters = [
        builds.train(classifier(1), r=2),
        builds.train(classifier(5), r=16, target_modules=["key", "attention.output.dense"]),
        builds.train(classifier(3), rank_pattern={"value": 7}, modules_to_save=["pooler"]),
    ]
    built = [builds.runtime(each) for each in adapters]
    engine, given = built[0][1](), []
    assert all(each() is engine for _, each in built)
    run = builds.serve(engine)
    for trained, (packed, _) in zip(adapters, built, strict=True):
        builds.serve_runtime(packed, engine, lambda e: given.append(e) or run(e))(
            trained.sample.inputs
        )

    joined = run({name: np.concatenate([each[name] for each in given]) for name in given[0]})

    for number, (trained, (packed, _)) in enumerate(zip(adapters, built, strict=True)):
        own = {name: np.split(each, len(adapters))[number] for name, each in joined.items()}
        assert_answers(builds.serve_runtime(packed, engine, lambda _, own=own: own), trained.sample)
    assert [len(packed.signature.labels) for packed, _ in built] == [1, 5, 3]
    assert engine.signature.max_batch_size == 8


def test_a_diffusion_batch_gets_its_factors_once_and_padded_to_its_own_rank(builds):
    packed, engine = builds.runtime(builds.train("diffusion-unet"))

    assert packed.members["factors"].outputs[0].dims[::2] == [1, 8]
    assert engine().signature.max_batch_size == 0


def test_kohyas_convolutions_of_every_kernel_and_stride(builds, tmp_path):
    model, plain = TINY_MODELS["diffusion-unet"], builds.train("diffusion-unet")
    unet = model.load(plain.base)
    adapted, tensors = with_kohya(unet, kohya_keys(unet, "lora_unet_"), strength=0.3)
    save_file(tensors, tmp_path / "style.safetensors")
    with torch.no_grad():
        right = model.answer(
            adapted, **{n: torch.tensor(e) for n, e in plain.sample.inputs.items()}
        )
    sample = Sample(plain.sample.inputs, {name: each.numpy() for name, each in right.items()})
    trained = Trained(plain.task, plain.base, tmp_path / "style.safetensors", sample)

    check(builds, trained, scale=0.3, lora=ALL)
    with pytest.raises(Refusal, match=r"targetModules .* to \[all\] or to \[.*conv1, conv2"):
        builds.runtime(trained)


def test_each_row_has_its_own_convolution_factors(builds):
    trained = builds.train("image-classification", target_modules=["projection", "fc1"])
    _, engine = check(builds, trained, lora=ALL)

    assert engine.signature.max_batch_size == 8


@pytest.mark.parametrize("name", ["text-classification", "diffusion-unet"])
def test_each_row_chooses_its_strength_on_top_of_the_scale(builds, name):
    model, trained = TINY_MODELS[name], builds.train(name)
    packed, engine = builds.runtime(trained, scale=0.5, per_request=True)
    infer, strengths = builds.serve_runtime(packed, engine()), [2, 0, -0.6]
    answers = infer(trained.sample.inputs | {"lora_scale": np.float32(strengths)[:, None]})

    adapted = model.load(trained.base)
    if name == "diffusion-unet":
        adapted.load_lora_adapter(
            trained.adapter, prefix="unet", adapter_name="default", use_safetensors=True
        )
    else:
        adapted = peft.PeftModel.from_pretrained(adapted, trained.adapter)
    for row, strength in enumerate(strengths):
        for layer in (e for e in adapted.modules() if isinstance(e, peft.tuners.lora.LoraLayer)):
            layer.set_scale("default", 0.5 * strength)
        with torch.no_grad():
            inputs = {n: torch.tensor(e) for n, e in trained.sample.inputs.items()}
            for output, right in model.answer(adapted.eval(), **inputs).items():
                np.testing.assert_allclose(answers[output][row], right[row], atol=2e-5)
    requests = packed.probes.requests
    assert judge(packed.probes, [infer(each.inputs) for each in requests]).conclusive
    ignoring = (e.inputs | {"lora_scale": np.ones_like(e.inputs["lora_scale"])} for e in requests)
    with pytest.raises(Refusal, match="wrong answers"):
        judge(packed.probes, list(map(infer, ignoring)))


def test_a_stack_equals_pefts_with_both_adapters_active(builds):
    model = TINY_MODELS["feature-extraction"]
    first, second = builds.train(model), builds.train(model, r=3, target_modules=["key", "value"])
    both = peft.PeftModel.from_pretrained(model.load(first.base), first.adapter, "one")
    both.load_adapter(second.adapter, "two")
    both.base_model.set_adapter(["one", "two"])
    for layer in (e for e in both.modules() if isinstance(e, peft.tuners.lora.LoraLayer)):
        layer.set_scale("two", -0.5)
    with torch.no_grad():
        right = both.eval()(**{n: torch.tensor(e) for n, e in first.sample.inputs.items()})[0]
    further = Entry(second.adapter, MergeOptions(scale=-0.5))
    packed, engine = builds.runtime(first, further)

    sample = Sample(first.sample.inputs, {"last_hidden_state": right.numpy()})
    assert_answers(builds.serve_runtime(packed, engine()), sample)
    with pytest.raises(Refusal, match=r"has rank 7, and the engine takes 4.*maxRank"):
        builds.runtime(first, further, lora={"maxRank": 4})


def architecture(config, targets, **settings):
    return TinyModel(
        "text-classification",
        lambda: hf.AutoModelForSequenceClassification.from_config(config(**TEXT | settings)),
        partial(
            hf.AutoModelForSequenceClassification.from_pretrained,
            num_labels=4,
            ignore_mismatched_sizes=True,
        ),
        {"task_type": "SEQ_CLS", "target_modules": targets},
        text,
        fields("logits"),
    )


_SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ARCHITECTURES = {
    # Its projections also run on the positions, which have no rows.
    "deberta-v3": architecture(
        hf.DebertaV2Config,
        None,
        relative_attention=True,
        share_att_key=True,
        pos_att_type=["p2c", "c2p"],
        pooler_hidden_size=32,
    ),
    "gpt2": architecture(hf.GPT2Config, None, **_SPECIAL),
    "albert": architecture(hf.AlbertConfig, ["query"], embedding_size=8, num_hidden_layers=2),
    "distilbert": architecture(hf.DistilBertConfig, ["q_lin", "out_lin"], hidden_dim=48),
    "roberta": architecture(hf.RobertaConfig, None),
    "modernbert": architecture(
        hf.ModernBertConfig, ["Wqkv"], **_SPECIAL, cls_token_id=1, sep_token_id=2
    ),
    "llama": architecture(hf.LlamaConfig, None, **_SPECIAL),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=pytest.mark.slow if name in ("deberta-v3", "gpt2") else pytest.mark.release
        )
        for name in ARCHITECTURES
    ],
)
def test_other_architectures_with_a_head_of_another_size(builds, name):
    _, engine = check(builds, builds.train(ARCHITECTURES[name]))

    assert bool(engine.signature.max_batch_size) == (name != "deberta-v3")
