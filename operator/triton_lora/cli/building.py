"""`triton-lora build` and `export`: what the Jobs do, into a repository without an operator."""

import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer
from pydantic import ValidationError

from triton_lora.api.model import Model
from triton_lora.api.recipe import Backend, EngineSettings, LoraSupport, Precision, Task
from triton_lora.cli.merge import (
    Adapters,
    AllowOtherBase,
    Alpha,
    Alphas,
    Scale,
    Scales,
    Skip,
    merge_options,
    stack_of,
)
from triton_lora.cli.process import cleaning_up_when_terminated
from triton_lora.errors import Outage, Refusal

if TYPE_CHECKING:
    from triton_lora.export.contents import Contents

LLM_PANEL = "For language models"
_STAND_IN = "TRITON_LORA_LLM_STAND_IN"
_OPTIONS = {"max_rank": "max_lora_rank", "host_memory": "lora_cache_memory"}
_OPTIONS |= {"target_modules": "lora_module"}

BackendOption = Annotated[Backend, typer.Option(help="The Triton backend to build for.")]
TaskOption = Annotated[
    Task | None, typer.Option(help="What the model does.", show_default="detected")
]
PrecisionOption = Annotated[
    Precision | None,
    typer.Option(
        help="Of weights and arithmetic.",
        show_default="fp32, or for a language model the base's 16-bit type",
    ),
]
MaxBatchSize = Annotated[int, typer.Option(help="The largest batch in a request.")]
MaxSequenceLength = Annotated[
    int | None, typer.Option(help="The most tokens in a text.", show_default="from the base")
]
NoTextPairs = Annotated[
    bool, typer.Option("--no-text-pairs", help="Keep the tokens after a separator in segment 0.")
]
MaxImageSize = Annotated[
    int | None,
    typer.Option(help="A diffusion model's longest side, in pixels.", show_default="from the base"),
]
MountPath = Annotated[
    str | None,
    typer.Option(help="Where Triton will see the repository.", show_default="where it is written"),
]
Mode = Annotated[
    Literal["Merged", "Runtime"],
    typer.Option(help="An engine for each adapter, or one for all.", case_sensitive=False),
]
MaxLoraRank = Annotated[
    int | None, typer.Option(help="The highest rank of runtime adapters.", show_default="64")
]
LoraModules = Annotated[
    list[str] | None,
    typer.Option(
        help="One that runtime adapters may change, or `all`. Repeatable.",
        show_default="those that trainers adapt",
    ),
]
ScalePerRequest = Annotated[
    bool, typer.Option("--scale-per-request", help="Give runtime adapters the input lora_scale.")
]
Llmapi = Annotated[
    bool,
    typer.Option(
        "--llmapi",
        help="Serve the merged checkpoint, for releases without engines.",
        rich_help_panel=LLM_PANEL,
    ),
]

_Settings = TypeVar("_Settings", bound=Model)


def settings(kind: type[_Settings], **values: Any) -> _Settings:
    """Returns the settings of the options that were given. An error names the option."""
    try:
        return kind(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        field = re.sub("[A-Z]", r"_\g<0>", str(first["loc"][0])).lower()
        option = _OPTIONS.get(field, field).replace("_", "-")
        raise Refusal("InvalidOptions", f"--{option}: {first['msg']}.") from error


def _lora(max_rank: int | None, modules: list[str] | None) -> LoraSupport | None:
    is_given = max_rank is not None or modules
    return settings(LoraSupport, max_rank=max_rank, target_modules=modules) if is_given else None


def uses_stand_in() -> bool:
    return os.environ.get(_STAND_IN) == "1"


@contextmanager
def _building(contents: "Contents") -> Iterator[None]:
    """Surrounds a build: cleans up if it is terminated, and names the cause if it fails."""
    if contents.target.runtime == "stand-in":
        report("note: This is built with the stand-in toolchain. Only the sandbox can serve it.")
    try:
        # Scripts know a terminated build by the status of Ctrl-C.
        with cleaning_up_when_terminated(128 + signal.SIGINT):
            yield
    except ModuleNotFoundError as error:
        raise Refusal(
            "MissingLibrary",
            f"This build needs {error.name}. Run: pip install 'triton-lora-operator[build]'",
        ) from error
    except OSError as error:
        raise Outage("DiskError", f"The model could not be written: {error}") from error


def report(message: str) -> None:
    typer.echo(message, err=True)


def build(
    base: Annotated[str, typer.Option(help="The base model: a folder, or an address.")],
    adapter: Adapters,
    name: Annotated[str, typer.Option(help="The model's name in Triton.")],
    backend: BackendOption,
    out: Annotated[Path, typer.Option(help="The model repository.", file_okay=False)],
    task: TaskOption = None,
    precision: PrecisionOption = None,
    scale: Scales = None,
    alpha: Alphas = None,
    skip: Skip = None,
    allow_other_base: AllowOtherBase = False,
    max_batch_size: MaxBatchSize = 8,
    max_sequence_length: MaxSequenceLength = None,
    no_text_pairs: NoTextPairs = False,
    max_image_size: MaxImageSize = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a model of this name.")] = False,
    mode: Mode = "Merged",
    max_lora_rank: MaxLoraRank = None,
    lora_module: LoraModules = None,
    scale_per_request: ScalePerRequest = False,
    mount_path: MountPath = None,
    llmapi: Llmapi = False,
) -> None:
    """Build an adapter, or a stack, into a Triton repository."""
    from triton_lora.export.contents import Contents

    engine = settings(
        EngineSettings,
        backend=backend,
        precision=precision,
        max_batch_size=max_batch_size,
        max_sequence_length=max_sequence_length,
        text_pairs=False if no_text_pairs else None,
        max_image_size=max_image_size,
        lora=_lora(max_lora_rank, lora_module),
    )
    (first, options), *further = stack_of(adapter, scale, alpha, skip)
    contents = Contents(
        base,
        {name: first},
        engine,
        options,
        task=task,
        mode="Runtime" if mode == "Runtime" else None,
        further=further,
        scale_per_request=scale_per_request,
        llmapi=llmapi,
        stand_in=uses_stand_in(),
        allow_other_base=allow_other_base,
    )
    with _building(contents):
        from triton_lora.export.repository import add_adapter

        add_adapter(contents, out, mount=mount_path, replace=force, report=report)
    print(out / name)


def _for_llm(text: str, default: str) -> Any:
    return typer.Option(help=text, show_default=default, rich_help_panel=LLM_PANEL)


def export(
    base: Annotated[str, typer.Option(help="A model or an engine: a folder, or an address.")],
    adapter: Annotated[
        list[str],
        typer.Option(
            metavar="NAME=ADAPTER",
            help="The name that clients call, and a file, a folder or an address. Repeatable.",
        ),
    ],
    backend: BackendOption,
    out: Annotated[Path, typer.Option(help="A new or empty folder.", file_okay=False)],
    sagemaker: Annotated[
        bool, typer.Option("--sagemaker", help="Write model.tar.gz and its environment.")
    ] = False,
    mount_path: MountPath = None,
    task: TaskOption = None,
    precision: PrecisionOption = None,
    scale: Scale = 1.0,
    alpha: Alpha = None,
    skip: Skip = None,
    allow_other_base: AllowOtherBase = False,
    max_batch_size: MaxBatchSize = 8,
    max_sequence_length: MaxSequenceLength = None,
    no_text_pairs: NoTextPairs = False,
    max_image_size: MaxImageSize = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export.")] = False,
    mode: Mode = "Merged",
    max_lora_rank: MaxLoraRank = None,
    lora_module: LoraModules = None,
    scale_per_request: ScalePerRequest = False,
    llmapi: Llmapi = False,
    max_num_tokens: Annotated[int | None, _for_llm("The most tokens in one step.", "8192")] = None,
    tensor_parallelism: Annotated[int | None, _for_llm("GPUs to split over.", "1")] = None,
    kv_cache_tokens: Annotated[
        int | None, _for_llm("The size of the key-value cache.", "a full batch")
    ] = None,
    lora_cache_memory: Annotated[
        str | None, _for_llm("Host memory for runtime adapters.", "1Gi")
    ] = None,
) -> None:
    """Write a Triton repository, or a SageMaker archive, that serves adapters by name."""
    from triton_lora.api.serving import LoraCache, ServingSettings
    from triton_lora.export.contents import Contents

    cache = None
    if lora_cache_memory is not None:
        cache = settings(LoraCache, host_memory=lora_cache_memory)
    engine = settings(
        EngineSettings,
        backend=backend,
        precision=precision,
        max_batch_size=max_batch_size,
        max_sequence_length=max_sequence_length,
        text_pairs=False if no_text_pairs else None,
        max_image_size=max_image_size,
        max_num_tokens=max_num_tokens,
        tensor_parallelism=tensor_parallelism,
        lora=_lora(max_lora_rank, lora_module),
    )
    contents = Contents(
        base,
        _named(adapter),
        engine,
        merge_options(scale, alpha, skip),
        settings(ServingSettings, kv_cache_tokens=kv_cache_tokens, lora_cache=cache),
        task,
        "Runtime" if mode == "Runtime" else None,
        llmapi,
        uses_stand_in(),
        allow_other_base,
        scale_per_request=scale_per_request,
    )
    with _building(contents):
        from triton_lora.export import repository

        repository.export_repository(
            contents, out, sagemaker=sagemaker, mount=mount_path, replace=force, report=report
        )
    print(out / (repository.ARCHIVE if sagemaker else repository.START_SCRIPT))


def _named(pairs: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for pair in pairs:
        name, _, address = pair.partition("=")
        # An address may have a signature after its own "=", so it is not repeated.
        if not address or "/" in name:
            raise Refusal("InvalidOptions", "Give each --adapter a name, as in support=./support.")
        if name in adapters:
            raise Refusal("InvalidOptions", f"--adapter names {name} twice.")
        adapters[name] = address
    return adapters
