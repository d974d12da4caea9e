"""Writes tasks/model_types.json. Run it when transformers is upgraded."""

import json
from typing import get_args

import transformers as hf

from triton_lora.api.recipe import Task
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.definition import ENCODER_DECODERS, TABLE


def table():
    types = {}
    for task in get_args(Task):
        name = task_definition(task).model_class
        if name.startswith("transformers.Auto"):
            types[name] = getattr(hf, name.partition(".")[2])._model_mapping._model_mapping
    types[ENCODER_DECODERS] = hf.AutoModelForSeq2SeqLM._model_mapping._model_mapping
    return json.dumps({k: " ".join(sorted(v)) for k, v in sorted(types.items())}, indent=1) + "\n"


if __name__ == "__main__":
    TABLE.write_text(table())
