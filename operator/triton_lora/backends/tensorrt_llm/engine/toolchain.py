"""Drives TensorRT-LLM 1.2.1, the last release that has engines.

Both steps are subprocesses. TensorRT-LLM has a Python of its own, may abort its process, and gives
the converted weights' memory back only by ending.
"""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from triton_lora.api.model import Json
from triton_lora.api.recipe import Precision, Target
from triton_lora.builder.llm.checkpoint import write_model
from triton_lora.builder.llm.decoder import CLASS_OF_FAMILY
from triton_lora.builder.llm.tokens import Vocabulary
from triton_lora.errors import Outage, Refusal
from triton_lora.lora.base.checkpoint import Checkpoint
from triton_lora.lora.formats.dtypes import DTYPE_NAMES
from triton_lora.lora.formats.files import read_json
from triton_lora.lora.plan import MergePlan
from triton_lora.lora.precision.survival import Survival

log = logging.getLogger(__name__)

_STAND_IN = Path(__file__).parents[3] / "sandbox" / "stand_ins" / "tensorrt_llm_toolchain"
_IMAGE = "nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3"
_LINES_KEPT = 200
# TensorRT's first error is the cause of those that follow. Python's last exception is.
_LOGGED_ERROR = re.compile(r"\[TRT\] \[E\]|\[TensorRT-LLM\]\[ERROR\]")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)\b|trtllm-build: error")
_NO_GPU = re.compile(r"libcuda\.so|no NVIDIA driver|No CUDA GPUs|CUDA driver version is insuff")


@dataclass(frozen=True)
class EnginePlan:
    precision: Precision
    tensor_parallelism: int
    max_batch_size: int
    max_sequence_length: int
    max_num_tokens: int
    max_lora_rank: int | None = None
    """None for an engine that takes no runtime adapters."""
    lora_modules: tuple[str, ...] = ()
    """In TensorRT-LLM's names, such as `attn_q`."""


@dataclass(frozen=True)
class Toolchain:
    """Where TensorRT-LLM is. The defaults are those of NVIDIA's image."""

    home: Path | None = None
    """A folder with trtllm-build and the Python package, to use in place of those installed."""
    llmapi: Path = Path("/app/all_models/llmapi/tensorrt_llm/1")

    def llmapi_files(self) -> dict[str, Path]:
        """Returns the code of NVIDIA's llmapi model, by file name."""
        if not (self.llmapi / "model.py").is_file():
            raise Refusal(
                "TensorRtLlmMissing",
                f"NVIDIA's llmapi model is not in {self.llmapi}. Build in an image that is made "
                "from the server's own `-trtllm-python-py3` image.",
            )
        return {path.name: path for path in sorted(self.llmapi.glob("*.py"))}

    def programs(self) -> tuple[str, list[str]]:
        """Returns the Python that has TensorRT-LLM and the command for trtllm-build, or refuses."""
        if self.home:
            return sys.executable, [sys.executable, str(self.home / "trtllm-build")]
        if builder := shutil.which("trtllm-build"):
            with open(builder, "rb") as script:
                shebang = re.fullmatch(rb"#!(/\S*/python[\d.]*)\s*", script.readline(4096))
            return os.fsdecode(shebang[1]) if shebang else sys.executable, [builder]
        if shutil.which("trtllm-serve"):
            raise Refusal(
                "EnginesUnsupported",
                "This TensorRT-LLM has no trtllm-build: engines ended with release 1.2.1. Build "
                f"and serve on {_IMAGE}. To try merged adapters on NVIDIA's llmapi model, set "
                "llmapi: true for this image in the TritonPool's builders (for a local build, "
                "--llmapi).",
            )
        raise Refusal(
            "TensorRtLlmMissing",
            "TensorRT-LLM is not installed: there is no trtllm-build on PATH. Build in the "
            f"server's image, such as {_IMAGE}.",
        )

    def environment(self, scratch: Path) -> dict[str, str]:
        # torch asks for the user's name, which a pod's numeric user lacks.
        environment = {"USER": "builder", **os.environ}
        environment |= {"HF_HUB_OFFLINE": "1", "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
        if not os.access(environment.get("HOME", ""), os.W_OK):
            environment["HOME"] = str(scratch)
        if self.home:
            paths = [str(self.home), environment.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return environment


def toolchain_of(target: Target) -> Toolchain:
    return (
        Toolchain(_STAND_IN, _STAND_IN / "llmapi") if target.runtime == "stand-in" else Toolchain()
    )


def build_engine(
    toolchain: Toolchain, checkpoint: Path, plan: EnginePlan, out: Path
) -> dict[str, str]:
    """Writes config.json and each rank's engine into `out`, and returns the toolchain's versions.

    `checkpoint` must come from `write_checkpoint`, since the converter runs any code in it. The
    build needs disk space beside `out` for one more copy of the weights.
    """
    python, builder = toolchain.programs()
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent) as folder:
        scratch = Path(folder).absolute()
        environment = toolchain.environment(scratch)
        # Named from the working directory: the converter takes any path with "vila" or "llava" in
        # it for such a model.
        (scratch / "source").symlink_to(checkpoint.absolute())
        script = str(Path(__file__).with_name("toolchain_convert.py"))
        dtype, ranks = DTYPE_NAMES[plan.precision], str(plan.tensor_parallelism)
        arguments = ["source", "converted", dtype, ranks]
        _run("convert the checkpoint", [python, script, *arguments], scratch, environment)
        folders = ["--checkpoint_dir", "converted", "--output_dir", str(out.absolute())]
        _run("build the engine", [*builder, *folders, *build_flags(plan)], scratch, environment)
        versions: dict[str, str] = json.loads((scratch / "versions.json").read_bytes())
    for name in ("config.json", *(f"rank{n}.engine" for n in range(plan.tensor_parallelism))):
        if not (out / name).is_file():
            raise _failure("build the engine", f"trtllm-build ended without writing {name}")
    return versions


def build_flags(plan: EnginePlan) -> list[str]:
    # The fused attention kernels exist for 16 bits only.
    fused = "disable" if plan.precision == "fp32" else "enable"
    options = {
        "max_batch_size": plan.max_batch_size,
        "max_input_len": plan.max_sequence_length - 1,
        "max_seq_len": plan.max_sequence_length,
        "max_num_tokens": plan.max_num_tokens,
        "gemm_plugin": "auto",
        "kv_cache_type": "paged",
        "remove_input_padding": "enable",
        "context_fmha": fused,
        "use_paged_context_fmha": fused,
    }
    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    if plan.max_lora_rank is not None:
        # Never --lora_dir: that adapter's embeddings would replace the base's for all adapters.
        flags += ["--lora_plugin", "auto", "--max_lora_rank", str(plan.max_lora_rank)]
        flags += ["--lora_target_modules", *plan.lora_modules]
    return flags


def _run(step: str, command: Sequence[str], folder: Path, environment: dict[str, str]) -> None:
    log.info("Running TensorRT-LLM to %s", step)
    lines: deque[str] = deque(maxlen=_LINES_KEPT)
    first_error = ""
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in filter(None, map(str.rstrip, process.stdout or ())):
                log.info("%s", line)
                lines.append(line)
                if not first_error and _LOGGED_ERROR.search(line):
                    first_error = line
        except BaseException:
            process.kill()
            raise
    if process.returncode == 0:
        return
    exception = next(filter(_EXCEPTION.match, reversed(lines)), "")
    if process.returncode < 0:
        ending = f"it was ended by signal {-process.returncode}"
    else:
        ending = lines[-1] if lines else f"it ended with status {process.returncode}"
    if _NO_GPU.search(exception):
        raise Outage(
            "NoGpu",
            f"TensorRT-LLM could not start: {exception}. Build on a machine with the server's GPU.",
        )
    raise _failure(step, first_error or exception or ending)


def _failure(step: str, cause: str) -> Refusal:
    return Refusal(
        "EngineBuildFailed",
        f"TensorRT-LLM could not {step}: {cause[:600].rstrip('.')}. If it ran out of memory, lower "
        "maxNumTokens or maxBatchSize, or give the build more memory.",
    )


def write_checkpoint(
    base: Checkpoint,
    plan: MergePlan | None,
    vocabulary: Vocabulary,
    precision: Precision,
    out: Path,
) -> Survival:
    """Writes the merged model as NVIDIA's converter reads it."""
    survival = write_model(base, plan, vocabulary, precision, out)
    config = portable_config(read_json(out / "config.json", "CorruptBase"))
    # The converter picks its model by the class, and may load the weights in the stated type.
    config["architectures"] = [CLASS_OF_FAMILY[config["model_type"]]]
    config["dtype"] = config["torch_dtype"] = DTYPE_NAMES[precision]
    (out / "config.json").write_text(json.dumps(config, indent=2))
    return survival


def portable_config(config: Json) -> Json:
    """Returns a Hugging Face config that TensorRT-LLM reads correctly, and that names no code.

    It trusts remote code, so `auto_map` would run. Its transformers may be older than 5, and would
    then take the default in place of `rope_parameters` without a word.
    """
    portable = {key: value for key, value in config.items() if key != "auto_map"}
    if isinstance(rope := config.get("rope_parameters"), dict):
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        portable["rope_scaling"] = None if rope.get("rope_type") in (None, "default") else scaling
        if "rope_theta" in rope:
            portable["rope_theta"] = rope["rope_theta"]
        del portable["rope_parameters"]
    if "dtype" in config:
        portable["torch_dtype"] = config["dtype"]
    return portable
