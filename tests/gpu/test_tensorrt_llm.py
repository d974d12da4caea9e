"""Builds real TensorRT-LLM engines and serves them. Run it in Triton's -trtllm-python-py3 image."""

import shutil
import subprocess

import pytest

from tests.llm.engine_checks import Trained, check_merged, check_runtime

# Each engine takes minutes to build.
pytestmark = [pytest.mark.gpu, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def tritonserver():
    for program in ("nvidia-smi", "trtllm-build", "tritonserver"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not on PATH")
    if not subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.startswith(b"GPU"):
        pytest.skip("nvidia-smi finds no GPU")
    return shutil.which("tritonserver")


@pytest.mark.parametrize("check", [check_merged, check_runtime])
@pytest.mark.parametrize(
    ("family", "precision"),
    [
        ("llama", "fp16"),
        ("llama", "bf16"),
        ("mistral", "fp16"),
        ("qwen2", "bf16"),
        ("qwen3", "bf16"),
    ],
)
def test_the_real_backend_gives_the_text_of_peft(tritonserver, tmp_path, family, precision, check):
    check(Trained.write(tmp_path, family), tmp_path / "models", precision, tritonserver)
