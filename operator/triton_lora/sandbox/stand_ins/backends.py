"""The sandbox's backend directory: Triton's real python backend, and the two stand-ins."""

import shutil
from pathlib import Path

from triton_lora.sandbox.install import Toolchain


def write_backends(toolchain: Toolchain, folder: Path) -> None:
    here = Path(__file__).parent
    (folder / "onnxruntime").mkdir(parents=True)
    (folder / "python").symlink_to(toolchain.triton / "backends" / "python")
    shutil.copyfile(here / "onnxruntime_backend.py", folder / "onnxruntime" / "model.py")
    package, llm = "tensorrtllm_backend", folder / "tensorrtllm"
    shutil.copytree(here / package, llm / package, ignore=shutil.ignore_patterns("__pycache__"))
    (llm / "model.py").write_text(f"from {package}.model import TritonPythonModel\n")
