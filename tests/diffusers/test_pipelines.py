"""Images through real Triton, from what `build` writes, against each pipeline's own."""

import copy

import diffusers
import numpy as np
import peft
import pytest
import torch
import transformers

from tests.builder.tiny_models import flux, sd3
from tests.export.commands import run
from tests.llm.server import triton_server
from triton_lora.diffusers import use_triton
from triton_lora.errors import Outage, Refusal
from triton_lora.sandbox.demo.styles import generate, toy_pipeline, toy_text_encoder, toy_tokenizer

pytestmark = pytest.mark.release
ENDINGS = {"unet": "", "transformer": "", "text_encoder": "-text", "text_encoder_2": "-text-2"}
PROJECTED = transformers.CLIPTextModelWithProjection


def sdxl():
    config = dict(toy_pipeline().unet.config) | {"cross_attention_dim": 32}
    config |= {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    config |= {"projection_class_embeddings_input_dim": 16 + 6 * 4, "_use_default_values": []}
    return diffusers.StableDiffusionXLPipeline(
        **two_encoders(transformers.CLIPTextModel, toy_text_encoder(PROJECTED)),
        unet=diffusers.UNet2DConditionModel.from_config(config).eval(),
        scheduler=diffusers.EulerDiscreteScheduler(),
    )


def two_encoders(first, second, **vae):
    return {
        "vae": diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, **vae).eval(),
        "text_encoder": toy_text_encoder(first),
        "text_encoder_2": second,
        "tokenizer": toy_tokenizer(),
        "tokenizer_2": toy_tokenizer(),
    }


def flux_pipeline():
    sizes = {"d_model": 12, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 60}
    t5 = transformers.T5EncoderModel(transformers.T5Config(**sizes)).eval()
    return diffusers.FluxPipeline(
        **two_encoders(transformers.CLIPTextModel, t5, latent_channels=1, shift_factor=0.0),
        transformer=flux(pooled_projection_dim=16).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def sd3_pipeline():
    return diffusers.StableDiffusion3Pipeline(
        **two_encoders(PROJECTED, toy_text_encoder(PROJECTED), shift_factor=0.0),
        text_encoder_3=None,
        tokenizer_3=None,
        transformer=sd3(pooled_projection_dim=32, joint_attention_dim=32).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


@pytest.mark.parametrize(
    ("new", "components", "mode"),
    [
        (sdxl, ["unet", "text_encoder", "text_encoder_2"], "Runtime"),
        (flux_pipeline, ["transformer", "text_encoder"], "Runtime"),
        (flux_pipeline, ["transformer"], "Merged"),
        (sd3_pipeline, ["transformer", "text_encoder_2"], "Runtime"),
    ],
)
def test_an_image_equals_diffusers_own(tmp_path, monkeypatch, new, components, mode):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bare = new()
    own, layers = copy.deepcopy(bare), {}
    for name in components:
        getattr(bare, name).save_pretrained(tmp_path / name)
        targets = ["q_proj", "fc1"] if "text" in name else ["to_q", "to_v", "to_out.0"]
        config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False)
        getattr(own, name).add_adapter(config)
        layers[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(getattr(own, name))
    own.save_lora_weights(tmp_path / "style", **layers)
    options = {"height": 16, "width": 24, "num_images_per_prompt": 2}
    if mode == "Runtime":
        options[f"{'cross' if 'unet' in components else 'joint'}_attention_kwargs"] = {"scale": 0.7}
    for name in components:
        flags = [f"--skip={each}" for each in components if each != name]
        flags += ["--mode=Runtime", "--scale-per-request"] if mode == "Runtime" else []
        places = {
            "base": tmp_path / name,
            "adapter": tmp_path / "style",
            "out": tmp_path / "models",
        }
        named = {"name": f"style{ENDINGS[name]}", "max_batch_size": 3}
        result = run("build", *flags, backend="onnxruntime", **places, **named)
        assert result.exit_code == 0, result.exception
    with torch.no_grad():
        without, right = (
            generate(bare, **copy.deepcopy(options)),
            generate(own, **copy.deepcopy(options)),
        )

    with triton_server(tmp_path / "models", ["--disable-auto-complete-config"]) as server:
        image = generate(use_triton(bare, server.grpc, "style"), **options)
        with pytest.raises(Refusal, match="does not serve other"):
            use_triton(bare, server.grpc, "other")
        with pytest.raises(Outage, match="gRPC endpoint"):
            use_triton(bare, server.http, "style")

    assert np.abs(image - right).max() < 1e-3 * np.abs(without - right).max()
