"""One denoising step of Stable Diffusion 1.x, 2.x or XL, at any resolution."""

from typing import Any

from triton_lora.api.model import Json
from triton_lora.api.recipe import EngineSettings
from triton_lora.builder.tasks.definition import Axis, Input, TaskDefinition, require_ordered
from triton_lora.builder.tasks.text import sequence_axis

_PIXELS_PER_LATENT = 8
_SMALLEST_LATENT = 8
_CLIP_TOKENS = 77
# SDXL's refiner has five time ids where the base has six. Only this total tells them apart.
_REFINER_CONDITION_SIZE = 1280 + 5 * 256


def _accepts(config: Json) -> bool:
    return (
        config.get("_class_name") == "UNet2DConditionModel"
        and config.get("addition_embed_type") in (None, "text_time")
        and isinstance(config.get("cross_attention_dim"), int)
        and not any(map(config.get, ("class_embed_type", "num_class_embeds", "encoder_hid_dim")))
    )


def _inputs(config: Json, engine: EngineSettings) -> list[Input]:
    prompt = engine.replace(max_sequence_length=engine.max_sequence_length or _CLIP_TOKENS)
    inputs = [
        Input("sample", "FP32", (config["in_channels"], *_latent_axes(config, engine))),
        Input("timestep", "FP32", (1,), lambda random, shape: random.integers(0, 1000, shape)),
        Input(
            "encoder_hidden_states",
            "FP32",
            (sequence_axis(config, prompt), config["cross_attention_dim"]),
        ),
    ]
    if config.get("addition_embed_type") == "text_time":
        total = config["projection_class_embeddings_input_dim"]
        ids = 5 if total == _REFINER_CONDITION_SIZE else 6
        inputs += [
            Input("text_embeds", "FP32", (total - ids * config["addition_time_embed_dim"],)),
            Input(
                "time_ids", "FP32", (ids,), lambda random, shape: random.integers(0, 1024, shape)
            ),
        ]
    if config.get("time_cond_proj_dim"):  # latent consistency models take the guidance scale here
        inputs.append(Input("timestep_cond", "FP32", (config["time_cond_proj_dim"],)))
    return inputs


def latent_sizes(trained: int, engine: EngineSettings) -> list[int]:
    """Returns the smallest, the typical and the largest side of a latent."""
    small = _SMALLEST_LATENT
    usual = max(trained, 2 * small) * _PIXELS_PER_LATENT
    low, typical, high = engine.min_image_size, engine.opt_image_size, engine.max_image_size
    high = high or max(usual, low or 0, typical or 0)
    require_ordered("ImageSize", low, typical, high)
    sides = (low or small * _PIXELS_PER_LATENT, typical or usual, high)
    return [pixels // _PIXELS_PER_LATENT for pixels in sides]


def _latent_axes(config: Json, engine: EngineSettings) -> tuple[Axis, Axis]:
    small, size = _SMALLEST_LATENT, config.get("sample_size") or 64
    sizes = latent_sizes(max(size) if isinstance(size, list) else size, engine)
    # With an odd size the UNet scales up to the size of each skip connection, which is right for
    # all sizes. With an even one it just doubles.
    odd = 2 ** len(config["block_out_channels"]) + 1
    return (
        Axis("height", sizes[0], sizes[1], sizes[2], (2 * small, small), odd).within_range(),
        Axis("width", sizes[0], sizes[1], sizes[2], (small, small + 2), odd + 2).within_range(),
    )


def _forward(
    model: Any,
    sample: Any,
    timestep: Any,
    encoder_hidden_states: Any,
    text_embeds: Any = None,
    time_ids: Any = None,
    timestep_cond: Any = None,
) -> dict[str, Any]:
    def cast(tensor: Any) -> Any:
        return None if tensor is None else tensor.to(model.dtype)

    # The rest stays in fp32: the UNet computes angles in it, and joins text_embeds to those.
    noise = model(
        cast(sample),
        timestep[:, 0],
        cast(encoder_hidden_states),
        timestep_cond=cast(timestep_cond),
        added_cond_kwargs={"text_embeds": text_embeds, "time_ids": time_ids},
    )
    return {"out_sample": noise.sample}  # ONNX lets no output share an input's name


TASK = TaskDefinition(
    model_class="diffusers.UNet2DConditionModel",
    accepts=_accepts,
    needs="the text-conditioned UNet of a Stable Diffusion 1.x, 2.x or XL pipeline",
    inputs=_inputs,
    forward=_forward,
    architectures=("UNet2DConditionModel",),
    usual_modules=r"attentions\.[0-9]+\.",
    mixes_adapters=False,
)
