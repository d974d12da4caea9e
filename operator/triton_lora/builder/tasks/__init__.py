"""One module per task, named after it, with a `TASK` that defines it.

None of them imports torch at module level: the inspect and build Jobs read them too.
"""

from importlib import import_module

from triton_lora.api.recipe import Task
from triton_lora.builder.tasks.definition import TaskDefinition


def task_definition(task: Task) -> TaskDefinition:
    definition: TaskDefinition = import_module(f"{__name__}.{task.replace('-', '_')}").TASK
    return definition
