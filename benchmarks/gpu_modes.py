"""The time of one TensorRT run in both modes, in fp16. It needs a GPU, and skips without one.

    python -m benchmarks.gpu_modes [--models bert unet] [--rounds 200]

It times the engines alone, with their inputs on the GPU. Triton also copies the factors there.
"""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.parts.modes import REQUESTS, interleaved
from benchmarks.patch_steps import TASKS, prepare
from tests.builder.local_builds import LocalBuilds, Trained, open_model
from tests.gpu.engines import bind


def compare(trt, folder: Path, rounds: int) -> None:
    prepare(folder)
    builds, settings = LocalBuilds(folder), {"backend": "tensorrt", "precision": "fp16"}
    trained = Trained(TASKS[folder.name], folder / "base", folder / "adapter", None)
    merged = bind(trt, builds.build(trained, **settings))
    packed, engine = builds.runtime(trained, **settings)
    shared, supply = bind(trt, engine()), open_model(packed.files["factors/model.onnx"].parent)
    (sent,) = packed.members["factors"].inputs
    for name, inputs in REQUESTS[folder.name].items():
        factors = supply({sent.name: inputs[sent.name]})
        one, other, ratio = interleaved(merged(inputs)[0], shared(inputs | factors)[0], rounds)
        print(f"| {folder.name}, {name} | {one:.2f} | {other:.2f} | {ratio:.2f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=REQUESTS, default=list(REQUESTS))
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() and find_spec("tensorrt")):
        print("Skipped the comparison of speed: it needs a GPU and TensorRT.")
        return
    import tensorrt

    print("| Request | Merged, ms | Runtime, ms | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for model in arguments.models:
            compare(tensorrt, Path(scratch, model), arguments.rounds)


if __name__ == "__main__":
    main()
