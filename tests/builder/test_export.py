"""Bases that are out of the ordinary."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf

from tests.builder.local_builds import assert_answers
from tests.builder.tiny_models import TEXT, TINY_MODELS, VOCABULARY, text
from triton_lora.api.recipe import EngineSettings, Fit
from triton_lora.builder.onnx.export import export_base
from triton_lora.errors import Refusal
from triton_lora.identity.keys import export_settings


def test_only_the_precision_makes_another_export():
    engine = EngineSettings(
        backend="tensorrt",
        precision="fp16",
        max_batch_size=1,
        max_sequence_length=9,
        max_image_size=768,
    )
    assert export_settings(engine) == EngineSettings(precision="fp16")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_decoder_with_no_padding_token_classifies_padded_batches(builds):
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": VOCABULARY}
    gpt2 = replace(
        TINY_MODELS["text-classification"],
        new_base=lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**sizes)),
        # Training scripts set the padding token in code, and so the base does not record it.
        load=lambda base: hf.GPT2ForSequenceClassification.from_pretrained(base, pad_token_id=0),
    )
    trained = builds.train(gpt2, target_modules=["c_attn"])
    assert_answers(builds.serve(builds.build(trained)), trained.sample)


@pytest.mark.parametrize("trained_with", [0, 2])
def test_a_decoder_classifies_by_the_last_real_token_whatever_pads_it(builds, trained_with):
    def inputs(_):
        ids = np.array([[5, 6, 7, 8], [5, 6, 7, 0], [5, 6, 0, 0], [0, 0, 0, 0]])
        # The last two rows end in the base's padding token, unmasked, as where it also ends texts.
        mask = np.array([[1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 1, 0], [1, 1, 0, 0]])
        rows = slice(2 if trained_with else 4)
        return {"input_ids": np.where(mask, ids, trained_with)[rows], "attention_mask": mask[rows]}

    llama = replace(
        TINY_MODELS["text-classification"],
        new_base=llama_that_pads_with_0,
        load=partial(hf.LlamaForSequenceClassification.from_pretrained, pad_token_id=trained_with),
        inputs=inputs,
    )
    trained = builds.train(llama, target_modules=["v_proj"])
    assert_answers(builds.serve(builds.build(trained)), trained.sample)


def llama_that_pads_with_0():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, pad_token_id=0))


def test_a_pickled_convolutional_base_keeps_its_batch_norms_apart(builds):
    def new_base():
        config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
        model = hf.ResNetForImageClassification(config)
        model(torch.randn(4, 3, 32, 32))  # moves the running statistics off 0 and 1
        return model

    resnet = replace(
        TINY_MODELS["image-classification"],
        new_base=new_base,
        inputs=lambda random: {"pixel_values": random.random((2, 3, 224, 224), "float32")},
    )
    trained = builds.train(resnet, target_modules=["convolution"])
    weights = trained.base / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), trained.base / "pytorch_model.bin")
    weights.unlink()

    assert_answers(builds.serve(builds.build(trained)), trained.sample)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_rope_settings_and_the_new_tokens_of_training_reach_the_graph(builds):
    def load(base):
        rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
        settings = {"rope_parameters": rope, "max_position_embeddings": 160}
        loaded.append(hf.AutoModelForCausalLM.from_pretrained(base, **settings))
        loaded[0].resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
        return loaded[0]

    def with_new_tokens(random):
        inputs = text(random)
        inputs["input_ids"][:, 2] = VOCABULARY + 3
        return inputs

    loaded = []
    trained = builds.train(replace(TINY_MODELS["causal-lm"], load=load, inputs=with_new_tokens))
    loaded[0].config.save_pretrained(trained.adapter)
    built = builds.build(trained, max_sequence_length=160)

    assert built.signature.outputs[0].dims == [-1, VOCABULARY + 4]
    assert_answers(builds.serve(built), trained.sample)


def test_code_that_comes_with_a_base_is_not_run(tmp_path):
    base = tmp_path / "base"
    TINY_MODELS["sentence-embedding"].write_base(base)
    (base / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((base / "config.json").read_text())
    config |= {"model_type": "homemade", "auto_map": {"AutoConfig": "custom.Config"}}
    (base / "config.json").write_text(json.dumps(config))

    with pytest.raises(Refusal, match="could not be loaded"):
        export_base(base, Fit(task="feature-extraction"), EngineSettings(), tmp_path / "out")
    assert not (tmp_path / "ran").exists()
