"""`triton-lora export`: a Triton repository or a SageMaker archive that needs no operator."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from triton_lora.api.recipe import EngineSettings, LoraSupport
from triton_lora.cli import building
from triton_lora.cli.building import settings
from triton_lora.cli.merge import AllowOtherBase, Alpha, Scale, Skip, merge_options
from triton_lora.errors import Refusal


def _for_llm(text: str, default: str | bool = True, **more: Any) -> Any:
    return typer.Option(help=text, show_default=default, rich_help_panel=building.LLM_PANEL, **more)


def export(
    base: Annotated[str, typer.Option(help="A model or an engine: a folder, or an address.")],
    adapter: Annotated[
        list[str],
        typer.Option(
            metavar="NAME=ADAPTER",
            help="The name that clients call, and a file, a folder or an address. Repeatable.",
        ),
    ],
    backend: building.BackendOption,
    out: Annotated[Path, typer.Option(help="A new or empty folder.", file_okay=False)],
    sagemaker: Annotated[
        bool, typer.Option("--sagemaker", help="Write model.tar.gz and its environment.")
    ] = False,
    mount_path: building.MountPath = None,
    task: building.TaskOption = None,
    precision: building.PrecisionOption = None,
    scale: Scale = 1.0,
    alpha: Alpha = None,
    skip: Skip = None,
    allow_other_base: AllowOtherBase = False,
    max_batch_size: building.MaxBatchSize = 8,
    max_sequence_length: building.MaxSequenceLength = None,
    no_text_pairs: building.NoTextPairs = False,
    max_image_size: building.MaxImageSize = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export.")] = False,
    mode: Annotated[
        Literal["Merged", "Runtime"],
        _for_llm("An engine for each adapter, or one for all.", case_sensitive=False),
    ] = "Merged",
    llmapi: building.Llmapi = False,
    max_num_tokens: Annotated[int | None, _for_llm("The most tokens in one step.", "8192")] = None,
    tensor_parallelism: Annotated[int | None, _for_llm("GPUs to split over.", "1")] = None,
    kv_cache_tokens: Annotated[
        int | None, _for_llm("The size of the key-value cache.", "a full batch")
    ] = None,
    max_lora_rank: Annotated[int | None, _for_llm("Of runtime adapters.", "64")] = None,
    lora_module: Annotated[
        list[str] | None, _for_llm("One that runtime adapters may change. Repeatable.", "all")
    ] = None,
    lora_cache_memory: Annotated[
        str | None, _for_llm("Host memory for runtime adapters.", "1Gi")
    ] = None,
) -> None:
    """Write a Triton repository, or a SageMaker archive, that serves adapters by name."""
    from triton_lora.api.serving import LoraCache, ServingSettings
    from triton_lora.export.contents import Contents

    lora = cache = None
    if max_lora_rank is not None or lora_module:
        lora = settings(LoraSupport, max_rank=max_lora_rank, target_modules=lora_module)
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
        lora=lora,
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
        building.uses_stand_in(),
        allow_other_base,
    )
    with building.building(contents):
        from triton_lora.export import repository

        repository.export_repository(
            contents,
            out,
            sagemaker=sagemaker,
            mount=mount_path,
            replace=force,
            report=building.report,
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
