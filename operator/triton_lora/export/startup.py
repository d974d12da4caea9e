"""How Triton is started on an export: by a script, or by SageMaker's entry point."""

import re
import shlex
from collections.abc import Iterable

from triton_lora.backends.factors import CUDA_POOL_BYTES
from triton_lora.backends.registry import text_backends
from triton_lora.errors import Refusal
from triton_lora.export.contents import Contents
from triton_lora.export.models import Written
from triton_lora.identity.names import ROUTER, engine_model
from triton_lora.router.signature import HTTP_THREADS

SAGEMAKER_MOUNT = "/opt/ml/model"
# SageMaker's limit on a variable's value.
_LONGEST_VALUE = 1024
# SageMaker's entry point turns HTTP off, and the router calls the engines through it.
_LOCAL_HTTP = ("--allow-http=true", "--http-address=127.0.0.1")
# Every config is complete, and filling them in would open each engine a second time.
_NO_AUTO_COMPLETE = "--disable-auto-complete-config"
_CUDA_POOL = f"--cuda-memory-pool-byte-size=0:{CUDA_POOL_BYTES}"
_HTTP_THREADS = f"--http-thread-count={HTTP_THREADS}"


def check_mount(contents: Contents, mount: str) -> None:
    if not mount.startswith("/") or "\0" in mount:
        raise Refusal("InvalidOptions", f"--mount-path {mount!r} must be an absolute path.")
    if contents.generates_text and not re.fullmatch(r"[\w/.,:@%+=-]+", mount):
        raise Refusal(
            "InvalidOptions",
            f"Triton cannot serve a language model from {mount!r}, because its python backend "
            "pastes the path into a shell command. Give a --mount-path without spaces or quotes.",
        )


def check_for_sagemaker(contents: Contents) -> None:
    """Refuses, before anything is built, what one SageMaker endpoint could not serve."""
    count = len(contents.adapters)
    if count > 1 and not contents.generates_text:
        raise Refusal(
            "InvalidOptions",
            f"A SageMaker endpoint calls one model, and only {text_backends()} picks an adapter by "
            "name behind it. Export an archive for each adapter.",
        )
    engines = [engine_model("0" * 64)] * (1 if contents.mode else count)
    if (length := len(_loading([*engines, *contents.adapters]))) > _LONGEST_VALUE:
        raise Refusal(
            "InvalidOptions",
            f"The flags that load {count} adapters take {length} characters, and a SageMaker "
            f"variable holds {_LONGEST_VALUE}. Shorten the names, or export several archives.",
        )


def triton_flags(written: Written, mount: str) -> list[str]:
    """Returns the flags. In Triton's default mode it loads every model, and clients load none."""
    threads = [_HTTP_THREADS] if written.engines else []
    pool = [_CUDA_POOL] if written.takes_factors else []
    return [f"--model-repository={mount}", _NO_AUTO_COMPLETE, *threads, *pool]


def start_script(written: Written, mount: str) -> str:
    exports = [f"export {name}={value}" for name, value in written.launch.environment.items()]
    command = shlex.join([*written.launch.launcher, "tritonserver", *triton_flags(written, mount)])
    return "\n".join(["#!/bin/sh", *exports, f'exec {command} "$@"', ""])


def sagemaker_environment(contents: Contents, written: Written) -> dict[str, str]:
    """Returns the variables of the entry point, which loads and calls only the default model."""
    variables = {
        "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": next(iter(written.adapters)),
        "SAGEMAKER_TRITON_ADDITIONAL_ARGS": _NO_AUTO_COMPLETE,
        # Unless told, it logs every request.
        "SAGEMAKER_TRITON_LOG_VERBOSE": "false",
    }
    if written.takes_factors:
        variables["SAGEMAKER_TRITON_ADDITIONAL_ARGS"] += f" {_CUDA_POOL}"
    if contents.generates_text:
        variables |= {
            "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": ROUTER,
            "SAGEMAKER_TRITON_ADDITIONAL_ARGS": _loading([*written.engines, *written.adapters]),
            # The default, `infer`, refuses a model that can stream.
            "SAGEMAKER_TRITON_INFERENCE_TYPE": "generate",
        }
    return variables | dict(written.launch.environment)


def _loading(models: Iterable[str]) -> str:
    loads = (f"--load-model={model}" for model in models)
    return " ".join([_NO_AUTO_COMPLETE, *_LOCAL_HTTP, _HTTP_THREADS, *loads])
