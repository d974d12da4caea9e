"""One denoising step of Flux or Stable Diffusion 3, at any resolution."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from triton_lora.api.model import Json
from triton_lora.api.recipe import EngineSettings
from triton_lora.builder.tasks.definition import IN_BLOCKS, Axis, Fill, Input, TaskDefinition
from triton_lora.builder.tasks.diffusion_unet import latent_sizes
from triton_lora.builder.tasks.text import sequence_axis

_FLUX, _SD3 = "FluxTransformer2DModel", "SD3Transformer2DModel"
# The pipelines' longest prompt: T5's tokens, and for SD3 CLIP's too.
_PROMPT_TOKENS = {_FLUX: 512, _SD3: 77 + 512}
# Flux packs two by two latents into a token. It was trained on 1,024 pixels.
_FLUX_PATCH, _FLUX_LATENT = 2, 128


def _between(low: float, high: float) -> Fill:
    return lambda random, shape: random.uniform(low, high, shape)


def _positions(random: "np.random.Generator", shape: tuple[int, ...]) -> Any:
    return random.integers(0, _FLUX_LATENT // _FLUX_PATCH, shape)


def _inputs(config: Json, engine: EngineSettings) -> list[Input]:
    kind = config["_class_name"]
    longest = engine.max_sequence_length or _PROMPT_TOKENS[kind]
    prompt = sequence_axis({}, engine.replace(max_sequence_length=longest))
    conditions = [
        Input("encoder_hidden_states", "FP32", (prompt, config["joint_attention_dim"])),
        Input("pooled_projections", "FP32", (config["pooled_projection_dim"],)),
        Input("timestep", "FP32", (1,), _between(0, 1 if kind == _FLUX else 1000)),
    ]
    if kind == _SD3:
        latent = (config["in_channels"], *_patched_axes(config, engine))
        return [Input("hidden_states", "FP32", latent), *conditions]
    low, typical, high = ((e // _FLUX_PATCH) ** 2 for e in latent_sizes(_FLUX_LATENT, engine))
    image = Axis("image", low, typical, high, (16, 24), traced=20).within_range()
    axes = len(config.get("axes_dims_rope", (16, 56, 56)))
    inputs = [
        Input("hidden_states", "FP32", (image, config["in_channels"])),
        *conditions,
        Input("img_ids", "FP32", (image, axes), _positions),
        Input("txt_ids", "FP32", (prompt, axes), _positions),
    ]
    guidance = Input("guidance", "FP32", (1,), _between(1, 8))
    return [*inputs, guidance] if config.get("guidance_embeds") else inputs


def _patched_axes(config: Json, engine: EngineSettings) -> list[Axis]:
    """Returns the latent's height and width, in whole patches that the model has positions for."""
    patch = config["patch_size"]
    limit = patch * config["pos_embed_max_size"]
    sizes = latent_sizes(config["sample_size"], engine)
    low, typical, high = (min(size - size % patch, limit) for size in sizes)
    return [
        Axis(name, low, typical, high, probed, traced * patch).within_range()
        for name, probed, traced in (("height", (12, 8), 3), ("width", (8, 10), 5))
    ]


@dataclass
class _RowAngles:
    """Cosines or sines for each row. diffusers indexes one table for all, to add its axes."""

    values: Any

    def __getitem__(self, _: Any) -> Any:
        return self.values[:, :, None, :]


def _rotary_by_row(embedding: Any, ids: Any) -> tuple[_RowAngles, _RowAngles]:
    """Computes in fp32, since TensorRT has no fp64."""
    import torch

    angles = []
    for axis, width in enumerate(embedding.axes_dim):
        rates = np.repeat(embedding.theta ** -(np.arange(0, width, 2) / width), 2)
        angles.append(ids[:, :, axis, None] * torch.tensor(rates.tolist()))
    joined = torch.cat(angles, dim=-1)
    return _RowAngles(joined.cos()), _RowAngles(joined.sin())


def _forward(model: Any, timestep: Any, **tensors: Any) -> dict[str, Any]:
    import torch

    states = ("hidden_states", "encoder_hidden_states", "pooled_projections")
    given = {name: tensors[name].to(model.dtype) for name in states} | {"timestep": timestep[:, 0]}
    if "img_ids" not in tensors:
        return {"out_sample": model(**given).sample}
    # diffusers takes one set of positions for a batch, and Triton joins requests whose images
    # have as many tokens in other shapes.
    ids = torch.cat([tensors["txt_ids"], tensors["img_ids"]], dim=1)
    given |= {name: tensors[name][0] for name in ("img_ids", "txt_ids")}
    if "guidance" in tensors:
        given["guidance"] = tensors["guidance"][:, 0]
    model.pos_embed.forward = lambda _: _rotary_by_row(model.pos_embed, ids)
    try:
        return {"out_sample": model(**given).sample}
    finally:
        del model.pos_embed.forward


TASK = TaskDefinition(
    model_class="diffusers.AutoModel",
    accepts=lambda config: config.get("_class_name") in _PROMPT_TOKENS,
    needs="the transformer of a Flux.1 or Stable Diffusion 3 pipeline",
    inputs=_inputs,
    forward=_forward,
    architectures=(_FLUX, _SD3),
    usual_modules=IN_BLOCKS,
    mixes_adapters=False,
)
