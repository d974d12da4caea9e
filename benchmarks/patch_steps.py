"""The steps that the benchmarks time. Each runs in its own process and pays for its imports."""

import shutil
import sys
from pathlib import Path
from typing import Any

from triton_lora.cli.process import trim_start_and_exit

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
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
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
    from triton_lora.builder.onnx.export import export_base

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
            output_names=["output"],
            dynamic_axes={
                name: [0, 1] if tensor.dtype == torch.int64 else [0]
                for name, tensor in inputs.items()
            },
            dynamo=False,
        )


def serve_by_hand(folder: Path, name: str, hosts: list[str]) -> None:
    from concurrent.futures import ThreadPoolExecutor

    import boto3
    from tritonclient.grpc import InferenceServerClient

    (folder / "by_hand").mkdir(exist_ok=True)
    by_hand(folder)
    config = 'backend: "onnxruntime"\ninstance_group {count: 1}\n'
    axes = 4 if folder.name == "unet" else 3
    config += f'output {{name: "output" data_type: TYPE_FP32 dims: {[-1] * axes}}}\n'
    for key, tensor in example(folder).items():
        kind = "FP32" if tensor.is_floating_point() else "INT64"
        config += f'input {{name: "{key}" data_type: TYPE_{kind} dims: {[-1] * tensor.ndim}}}\n'
    s3 = boto3.client("s3")
    s3.put_object(Bucket="models", Key=f"{name}/{name}/config.pbtxt", Body=config.encode())
    s3.upload_file(str(folder / "by_hand/model.onnx"), "models", f"{name}/{name}/1/model.onnx")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda host: InferenceServerClient(f"{host}:8001").load_model(name), hosts))


def patch(folder: Path) -> None:
    trim_start_and_exit()
    from triton_lora.api.recipe import MergeOptions
    from triton_lora.builder.onnx.description import read_description
    from triton_lora.builder.onnx.patch import match_updates
    from triton_lora.lora.base.checkpoint import read_base_index
    from triton_lora.lora.plan import plan_merge

    plan = plan_merge(folder / "adapter", read_base_index(folder / "base"), MergeOptions())
    description = read_description(folder / "export")
    match_updates(folder / "export", description, plan).write_model(folder / "patch")


def build(folder: Path) -> None:
    trim_start_and_exit()
    from triton_lora.api.recipe import ANY_TARGET, EngineSettings, MergeOptions, Recipe
    from triton_lora.builder import pipeline
    from triton_lora.builder.bases import open_base
    from triton_lora.builder.interface import BuildInputs
    from triton_lora.builder.onnx.description import read_description

    export, engine = folder / "export", EngineSettings(backend="onnxruntime")
    fit, base = read_description(export).fit, open_base(folder / "base")
    recipe = Recipe(base="base", adapter="adapter", options=MergeOptions(), fit=fit, engine=engine)
    inputs = BuildInputs(recipe, ANY_TARGET, base, lambda _: folder / "adapter", lambda: export)
    built = pipeline.build(inputs, folder / "build")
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
