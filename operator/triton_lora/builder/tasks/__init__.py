"""The definition of each task. None imports torch at module level, since every Job reads them."""

from triton_lora.api.recipe import Task
from triton_lora.builder.tasks import (
    clip_text,
    diffusion_transformer,
    diffusion_unet,
    image_classification,
    text_tasks,
)
from triton_lora.builder.tasks.definition import TaskDefinition

_TASKS: dict[Task, TaskDefinition] = text_tasks.TASKS | {
    "clip-text": clip_text.TASK,
    "clip-text-with-projection": clip_text.WITH_PROJECTION,
    "diffusion-transformer": diffusion_transformer.TASK,
    "diffusion-unet": diffusion_unet.TASK,
    "image-classification": image_classification.TASK,
}


def task_definition(task: Task) -> TaskDefinition:
    return _TASKS[task]
