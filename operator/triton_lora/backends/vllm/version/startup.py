"""Starts vLLM inside Triton's Python process, and says why if that fails."""

import json
import locale
import multiprocessing
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from .files import CHECKPOINT_FOLDER

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # All its processes are in this pod. Otherwise it looks for a route to a public address.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # A fork would copy Triton's shared memory and locks.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
_CAUSE = re.compile(r"^[\w.]*(?:Error|Exception): .+", re.MULTILINE)


def start_vllm(folder: Path, arguments: dict[str, Any]) -> Any:
    """Returns an AsyncLLM. Call it on the event loop that will use it."""
    # Triton's Python has an ASCII locale whatever LANG says, in which torch fails to import.
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    with tempfile.TemporaryDirectory() as scratch:
        errors = _log_errors(Path(scratch))
        try:
            return _engine(folder, arguments)
        except Exception as error:
            # The engine's own process has the cause, and this one only hears that it has ended.
            causes = _CAUSE.findall(errors.read_text(errors="replace"))
            cause = causes[0] if causes else " ".join(str(error).split())
            raise RuntimeError(f"vLLM does not start: {cause}") from None
        finally:
            del os.environ["VLLM_LOGGING_CONFIG_PATH"]


def guard_children() -> "subprocess.Popen[bytes]":
    """Starts a process that ends vLLM's if this one is killed. They would keep their memory."""
    children = [str(each.pid) for each in multiprocessing.active_children()]
    command = ["/bin/sh", "-c", 'read -r _; kill -9 "$@"', "guard", *children]
    return subprocess.Popen(command, stdin=subprocess.PIPE)


def _engine(folder: Path, arguments: dict[str, Any]) -> Any:
    from vllm import AsyncEngineArgs, AsyncLLMEngine
    from vllm.platforms import current_platform

    # On a CPU, compiling takes minutes and a C++ compiler. vLLM's sampler would do it regardless.
    if is_cpu := current_platform.is_cpu():
        os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
    given = AsyncEngineArgs(
        model=str(folder / CHECKPOINT_FOLDER),
        load_format="safetensors",
        trust_remote_code=False,
        # The router tokenises, and says how to sample.
        skip_tokenizer_init=True,
        generation_config="vllm",
        enforce_eager=is_cpu,
        disable_log_stats=True,
        **arguments,
    )
    return AsyncLLMEngine.from_engine_args(given)


def _log_errors(folder: Path) -> Path:
    """Has each of vLLM's processes copy its errors to a file, and returns the file."""
    errors, config = folder / "errors.log", folder / "logging.json"
    errors.touch()
    handlers = {
        "console": {"class": "logging.StreamHandler", "formatter": "vllm"},
        "errors": {"class": "logging.FileHandler", "filename": str(errors), "level": "ERROR"},
    }
    level = os.environ.get("VLLM_LOGGING_LEVEL", "INFO").upper()
    settings = {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"vllm": {"format": "vLLM %(levelname)s %(asctime)s %(message)s"}},
        "handlers": handlers,
        "loggers": {"vllm": {"handlers": list(handlers), "level": level, "propagate": False}},
    }
    config.write_text(json.dumps(settings))
    os.environ["VLLM_LOGGING_CONFIG_PATH"] = str(config)
    return errors
