"""Styles for a toy Stable Diffusion. Its weights are random, so its images are noise."""

import os
import shutil
import string
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import peft
import torch
import transformers
import yaml

from triton_lora.api.conditions import READY
from triton_lora.diffusers import use_triton
from triton_lora.errors import Refusal
from triton_lora.sandbox.demo.example import Example
from triton_lora.sandbox.demo.screen import Screen
from triton_lora.sandbox.session import Session, condition, has_settled, holds, manifest
from triton_lora.sandbox.traffic import PROTOCOLS
from triton_lora.sandbox.workloads import POOL
from triton_lora.verification.probes import Tensors

STYLE_FILE = "pytorch_lora_weights.safetensors"
_TARGETS = {"unet": ["to_q", "to_k", "to_v", "to_out.0"], "text_encoder": ["q_proj", "v_proj"]}
_WIDTH = 16


def toy_tokenizer() -> Any:
    letters = [*string.ascii_lowercase, *(f"{each}</w>" for each in string.ascii_lowercase)]
    words = [*letters, "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def toy_text_encoder(kind: Any = transformers.CLIPTextModel) -> Any:
    count = len(toy_tokenizer())
    sizes = {"hidden_size": _WIDTH, "intermediate_size": 24, "projection_dim": _WIDTH}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": count}
    ends = {"bos_token_id": count - 2, "eos_token_id": count - 1}
    return kind(transformers.CLIPTextConfig(**sizes, **ends, initializer_factor=2.0)).eval()


def toy_pipeline() -> Any:
    """Returns the same pipeline every time."""
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(16,),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=_WIDTH,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )
    pipeline = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval(),
        text_encoder=toy_text_encoder(),
        tokenizer=toy_tokenizer(),
        unet=unet.eval(),
        scheduler=diffusers.DDIMScheduler(clip_sample=False, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def write_style(folder: Path, seed: int, *components: str, rank: int = 4) -> Any:
    """Saves a LoRA with random factors, and returns the pipeline that has it, unmerged."""
    pipeline, layers = toy_pipeline(), {}
    torch.manual_seed(seed)
    for name in components:
        model = getattr(pipeline, name)
        options = {"target_modules": _TARGETS[name], "init_lora_weights": False}
        model.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, **options))
        layers[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(model)
    pipeline.save_lora_weights(folder, **layers)
    return pipeline


def generate(pipeline: Any, **options: Any) -> Any:
    generator = torch.Generator().manual_seed(0)
    given = {"num_inference_steps": 4, "output_type": "np"} | options
    return pipeline("a cat", generator=generator, **given).images


def prepare(folder: Path, session: Session) -> Example:
    for library in (transformers, diffusers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    toy_pipeline().save_pretrained(folder / "pipeline")
    uri = session.upload(folder / "pipeline", "toy-diffusion")
    random = np.random.default_rng(0)
    inputs = {
        "sample": random.standard_normal((2, 4, 16, 16), np.float32),
        "timestep": np.full((2, 1), 500, np.float32),
        "encoder_hidden_states": random.standard_normal((2, 8, _WIDTH), np.float32),
    }
    sample, timestep, prompt = map(torch.from_numpy, inputs.values())
    with torch.no_grad():
        right = {
            name: write_style(folder / name, seed, "unet").unet(sample, timestep[:, 0], prompt)[0]
            for seed, name in enumerate(("v1", "v2"), 1)
        }

    def recognise(answer: Tensors) -> str | None:
        fits = (
            n for n, each in right.items() if np.allclose(answer["out_sample"], each, atol=1e-4)
        )
        return next(fits, None)

    return Example(
        about="They are styles for a toy UNet with random weights. One engine serves all styles.",
        base_name="toy-unet",
        base_spec={"source": {"uri": f"{uri}/unet"}},
        adapter_spec={"mode": "Runtime"},
        versions={name: folder / name for name in right},
        protocols=PROTOCOLS,
        inputs=inputs,
        recognise=recognise,
        describe=lambda answer: [f"a denoising step, as {recognise(answer)} gives it"],
        encore=partial(_from_a_folder_to_images, folder, session, f"{uri}/text_encoder"),
    )


def _from_a_folder_to_images(folder: Path, session: Session, encoder: str, screen: Screen) -> None:
    screen.heading("7. From a folder of files to images")
    (folder / "styles").mkdir()
    files = {"Anime_Style_v2": ("unet", "text_encoder"), "Oil Painting": ("unet",)}
    pipelines = []
    for seed, (name, components) in enumerate(files.items(), 3):
        pipelines.append(write_style(folder / name, seed, *components))
        shutil.copy(folder / name / STYLE_FILE, folder / "styles" / f"{name}.safetensors")
    source = session.upload(folder / "styles", "styles")
    words = ["manifests", source, "--base-model", "toy-unet", "--mode", "Runtime"]
    printed = subprocess.check_output(
        [sys.executable, "-m", "triton_lora", *words],
        env=os.environ | session.state.environment(),
        text=True,
    )
    screen.command(" ".join(["triton-lora", *words]), printed)
    adapters = list(yaml.safe_load_all(printed))
    base = manifest("BaseModel", "toy-text", pool=POOL, source={"uri": encoder})
    screen.command("kubectl apply -f -", session.kubectl.apply(base, *adapters))
    with screen.busy(lambda: "Waiting for the adapters"):
        for name in (each["metadata"]["name"] for each in adapters):
            if not holds(found := next(filter(has_settled, session.watch(f"lora/{name}"))), READY):
                raise Refusal("DemoFailed", f"{name}: {condition(found, READY)['message']}")
    screen.command("kubectl get lora", session.kubectl("get", "lora"))
    url = f"{next(iter(session.ready_replicas().values()))}:8001"
    for name, own in zip(("anime-style-v2", "oil-painting"), pipelines, strict=True):
        error = np.abs(generate(use_triton(toy_pipeline(), url, name)) - generate(own)).max()
        screen.say(f'use_triton(pipeline, "{url}", "{name}")', "bold cyan")
        screen.say(f"No pixel differs from diffusers' own image by more than {error:.0e}.", "bold")
        if not error < 1e-3:
            raise Refusal("DemoFailed", f"The image of {name} is not diffusers' own.")
