"""The cost of the merged ONNX model of a further adapter, beside the by-hand route and `cp`.

    python -m benchmarks.patch [--models bert smol unet] [--rounds 3] [--work DIR]

Each route is a whole process on one thread, with a warm page cache. The routes take turns, and a
ratio is the median over rounds, so a busy machine slows both of its sides. The adapter has rank 16
and covers attention only. This module imports nothing heavy, since every route starts from it.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

HUB_MODELS = {
    "bert": "google-bert/bert-base-uncased",
    "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
TASKS: dict[str, Any] = {
    "bert": "feature-extraction",
    "smol": "causal-lm",
    "unet": "diffusion-unet",
}
TARGETS = {
    "bert": ["query", "value"],
    "smol": ["q_proj", "v_proj"],
    "unet": ["to_q", "to_k", "to_v", "to_out.0"],
}
ROUTES = {
    "by_hand": "PEFT merge, torch.onnx.export(dynamo=False)",
    "patch": "merged ONNX, patched",
    "build": "build_model: the same, and its probes",
    "cp": "cp of the base's data",
}


class Cost(NamedTuple):
    cpu: float
    wall: float
    mebibytes: float


def load_base(folder: Path) -> Any:
    import torch

    if folder.name == "unet":
        from diffusers import UNet2DConditionModel

        return UNet2DConditionModel.from_pretrained(folder / "base")
    from transformers import AutoModel, AutoModelForCausalLM

    loader = AutoModelForCausalLM if folder.name == "smol" else AutoModel
    return loader.from_pretrained(
        folder / "base", dtype=torch.float32, attn_implementation="eager", use_cache=False
    )


def example(folder: Path) -> dict[str, Any]:
    import torch

    torch.manual_seed(0)
    if folder.name == "unet":
        return {
            "sample": torch.randn(2, 4, 16, 16),
            "timestep": torch.tensor([[10.0], [900.0]]),
            "encoder_hidden_states": torch.randn(2, 8, 768),
        }
    ids = torch.randint(1000, 9000, (2, 16))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def prepare(folder: Path) -> None:
    import peft
    import torch

    torch.manual_seed(0)
    if folder.name == "unet":
        from diffusers import UNet2DConditionModel

        # Stable Diffusion 1.5 at a quarter of its width, with random weights.
        UNet2DConditionModel(
            sample_size=64,
            block_out_channels=(80, 160, 320, 320),
            norm_num_groups=16,
            cross_attention_dim=768,
        ).save_pretrained(folder / "base")
    else:
        from huggingface_hub import snapshot_download

        files = ["config.json", "model.safetensors"]
        downloaded = snapshot_download(HUB_MODELS[folder.name], allow_patterns=files)
        shutil.copytree(downloaded, folder / "base", dirs_exist_ok=True)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS[folder.name])
    model = peft.get_peft_model(load_base(folder), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    model.save_pretrained(folder / "adapter")


def export(folder: Path) -> None:
    from triton_lora.api.recipe import EngineSettings, Fit
    from triton_lora.builder.export import export_base

    export_base(folder / "base", Fit(task=TASKS[folder.name]), EngineSettings(), folder / "export")


def by_hand(folder: Path) -> None:
    import peft
    import torch

    class FirstOutput(torch.nn.Module):  # type: ignore[misc]
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: Any) -> Any:
            if folder.name == "unet":
                return self.model(tensors[0], tensors[1][:, 0], tensors[2])[0]
            return self.model(tensors[0], attention_mask=tensors[1])[0]

    merged = peft.PeftModel.from_pretrained(
        load_base(folder), folder / "adapter"
    ).merge_and_unload()
    inputs = example(folder)
    with torch.no_grad():
        torch.onnx.export(
            FirstOutput(merged).eval(),
            tuple(inputs.values()),
            folder / "by_hand" / "model.onnx",
            input_names=list(inputs),
            dynamic_axes={
                name: [0, 1] if tensor.dtype == torch.int64 else [0]
                for name, tensor in inputs.items()
            },
            dynamo=False,
        )


def patch(folder: Path) -> None:
    from triton_lora.adapters.checkpoint import read_base_index
    from triton_lora.adapters.plan import plan_merge
    from triton_lora.api.recipe import MergeOptions
    from triton_lora.builder.description import read_description
    from triton_lora.builder.patch import match_updates

    plan = plan_merge(folder / "adapter", read_base_index(folder / "base"), MergeOptions())
    description = read_description(folder / "export")
    match_updates(folder / "export", description, plan).write_model(folder / "patch")


def build(folder: Path) -> None:
    from triton_lora.adapters.checkpoint import read_base_index
    from triton_lora.api.recipe import EngineSettings, MergeOptions
    from triton_lora.builder.build import build_model

    built = build_model(
        folder / "export",
        read_base_index(folder / "base"),
        folder / "adapter",
        MergeOptions(),
        EngineSettings(backend="onnxruntime"),
        folder / "build",
    )
    (folder / "build" / "probes").write_bytes(built.probes.to_bytes())


def compare(folder: Path) -> None:
    """A fast route counts only if it makes the same model."""
    import numpy as np
    import onnxruntime

    shutil.copy(folder / "export" / "base.data", folder / "patch")
    inputs = {name: tensor.numpy() for name, tensor in example(folder).items()}
    ours, theirs = (
        onnxruntime.InferenceSession(folder / route / "model.onnx").run(None, inputs)[0]
        for route in ("patch", "by_hand")
    )
    if not np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs):
        sys.exit("the two routes give different answers")


def measure(step: str, folder: Path) -> Cost:
    shutil.rmtree(folder / step, ignore_errors=True)
    (folder / step).mkdir(parents=True)
    if step == "cp":
        command = ["cp", "--reflink=never", str(folder / "export/base.data"), str(folder / step)]
    else:
        call = f"from benchmarks.patch import Path, {step}; {step}(Path({str(folder)!r}))"
        command = [sys.executable, "-c", call]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"{step} failed for {folder.name}:\n{log.read()}")
    return Cost(usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss / 1024)


def report(folder: Path, rounds: int) -> None:
    print(f"\n{folder.name}")
    if not (folder / "export" / "export.json").exists():
        measure("prepare", folder)
        print(f"  the export, once per base: {measure('export', folder).cpu:.0f} CPU s")
    measure("build", folder)  # warms the page cache and the bytecode
    costs = [{route: measure(route, folder) for route in ROUTES} for _ in range(rounds)]
    measure("compare", folder)

    print(f"  {'':45}{'CPU s':>7}{'wall s':>8}{'MiB':>6}{'by hand / this':>16}{'this / cp':>11}")
    for route, title in ROUTES.items():
        cpu, wall, memory = map(median, zip(*(each[route] for each in costs), strict=True))
        saving = median(each["by_hand"].cpu / each[route].cpu for each in costs)
        copies = median(each[route].cpu / each["cp"].cpu for each in costs)
        print(f"  {title:45}{cpu:7.2f}{wall:8.2f}{memory:6.0f}{saving:15.1f}x{copies:10.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, help="keeps bases and exports for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for model in arguments.models:
            report((arguments.work or Path(scratch)).absolute() / model, arguments.rounds)


if __name__ == "__main__":
    main()
