"""Triton's `model_warmup` for a packed adapter.

Triton takes a warm-up file's bytes as they are. Given a .npy file it reads the header as values,
shifts all the rest, and TensorRT-LLM then caches those weights under the adapter's id.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from triton_lora.backends.tensorrt_llm.packing.pack import Pack

WARMUP_FOLDER = "warmup"
WARMUP_CONFIG = "model_warmup.pbtxt"


def write_warmup(folder: Path, pack: Pack, task_id: int) -> None:
    """Writes a request for one token. File names have the id, so adapters can share a model."""
    model = schema.ModelConfig()
    request = model.model_warmup.add(name=f"lora_{task_id}", batch_size=1)
    (folder / WARMUP_FOLDER).mkdir()

    def add(name: str, datatype: str, dims: Iterable[int], chunks: Iterable[bytes]) -> None:
        entry = request.inputs[name]
        entry.data_type, entry.input_data_file = f"TYPE_{datatype}", f"{task_id}.{name}"
        entry.dims.extend(dims)
        with (folder / WARMUP_FOLDER / entry.input_data_file).open("wb") as file:
            file.writelines(chunks)

    # Every vocabulary has a token 1.
    for name in ("input_ids", "input_lengths", "request_output_len"):
        add(name, "INT32", [1], [np.array(1, "<i4").tobytes()])
    add("lora_task_id", "UINT64", [1], [np.array(task_id, "<u8").tobytes()])
    add("lora_weights", pack.precision.upper(), pack.shape, pack.encoded_rows())
    add("lora_config", "INT32", pack.config.shape, [pack.config.tobytes()])
    (folder / WARMUP_CONFIG).write_text(text_format.MessageToString(model))
