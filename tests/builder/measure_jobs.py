"""Prints the peak memory and disk of each Job for a Hub model, as docs/guides/jobs.md quotes.

    python -m tests.builder.measure_jobs MODEL BACKEND:PRECISION...

Each Job is a process of its own, on real MinIO. `tensorrt` is TensorRT-RTX, which builds without
a GPU, and `tensorrt-llm` is the stand-in toolchain.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import peft
import psutil
import transformers
from huggingface_hub import snapshot_download

from tests.sources.servers import minio_server
from triton_lora.api.pool import StoreSpec
from triton_lora.api.recipe import EngineSettings, MergeOptions, Recipe, Target
from triton_lora.decide.build.tasks import build_tasks
from triton_lora.identity import jobs
from triton_lora.store.s3 import Bucket

RUNTIMES = {"tensorrt": "tensorrt-rtx", "tensorrt-llm": "stand-in"}


def size_of(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_blocks * 512
    return total


def memory_of(process):
    """Without mapped files, which the kernel takes back before it kills."""
    with suppress(psutil.Error):
        parts = [each.memory_info() for each in (process, *process.children(recursive=True))]
        return sum(each.rss - each.shared for each in parts)
    return 0


def run(label, step, connection, volume):
    store = StoreSpec(uri="s3://models/triton", endpoint=connection.endpoint)
    with TemporaryDirectory() as scratch:
        result = Path(scratch, "result")
        environment = os.environ | {
            jobs.REQUEST_VARIABLE: json.dumps(jobs.JobRequest(store=store, step=step).to_json()),
            jobs.NAME_VARIABLE: "measured",
            jobs.volume_variable("source"): str(volume),
            "AWS_ACCESS_KEY_ID": connection.access_key_id,
            "AWS_SECRET_ACCESS_KEY": connection.secret_access_key,
            "TRITON_LORA_TENSORRT_RTX": "1",
            "TMPDIR": scratch,
        }
        command = [sys.executable, "-m", "triton_lora", "job", "--result-file", result]
        job, memory, disk = psutil.Popen(command, env=environment, stderr=subprocess.DEVNULL), 0, 0
        while job.poll() is None:
            memory, disk = max(memory, memory_of(job)), max(disk, size_of(Path(scratch)))
            with suppress(psutil.TimeoutExpired):
                job.wait(0.05)
        found = jobs.JobResult.model_validate_json(result.read_text())
    print(f"{label}: {memory >> 20} MiB of memory, {disk >> 20} of disk", found.failure or "")
    return found


def fetch(name):
    return jobs.Fetch(source={"uri": f"pvc://claim/{name}"}, access={})


def measure(repository, engines, folder, connection):
    files = ["*.json", "*.txt", "model*.safetensors"]
    snapshot_download(repository, allow_patterns=files, local_dir=folder / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    print(f"{model.num_parameters():,} parameters, {size_of(folder / 'base') >> 20} MiB")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(folder / "adapter")

    base = run("snapshot", jobs.SnapshotStep(fetch=fetch("base")), connection, folder).digest
    for named in engines:
        backend, precision = named.split(":")
        engine = EngineSettings(backend=backend, precision=precision, max_sequence_length=128)
        target = Target(image="triton", runtime=RUNTIMES.get(backend))
        for mode in (None, "Runtime") if backend == "tensorrt-llm" else (None,):
            if mode:
                engine = EngineSettings.model_validate(engine.to_json() | {"lora": {}})
            common = {"base": base, "options": MergeOptions(), "engine": engine, "mode": mode}
            label = f"{named} {mode or 'Merged'}"
            step = jobs.InspectStep(fetch=fetch("adapter"), **common)
            found = run(f"{label}, inspect", step, connection, folder)
            for work in build_tasks(Recipe(adapter=found.digest, fit=found.fit, **common), target):
                run(f"{label}, {work.step.name}", work.step, connection, folder)


if __name__ == "__main__":
    with TemporaryDirectory() as folder, minio_server(Path(folder)) as connection:
        Bucket("models", connection).create()
        measure(sys.argv[1], sys.argv[2:], Path(folder), connection)
