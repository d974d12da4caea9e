"""SDXL's second text encoder, whose `text_embeds` go into the UNet's input of that name."""

from dataclasses import replace

from triton_lora.builder.tasks import clip_text

TASK = replace(
    clip_text.TASK,
    model_class="transformers.CLIPTextModelWithProjection",
    forward=lambda model, input_ids: clip_text.encode(model, input_ids, "text_embeds"),
    architectures=("CLIPTextModelWithProjection",),
    parts=("text projection",),
    head="text projection",
)
