"""`triton-lora build`: what the Jobs do, into a local Triton repository."""

import signal
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from triton_lora.api.recipe import Backend, EngineSettings, MergeOptions, Precision, Recipe, Task
from triton_lora.api.serving import ServingSettings
from triton_lora.cli.merge import Alpha, Scale, Skip, merge_options
from triton_lora.errors import Outage, Refusal


def build(
    base: Annotated[str, typer.Option(help="The base model: a folder, or an address.")],
    adapter: Annotated[str, typer.Option(help="The adapter: a file, a folder, or an address.")],
    name: Annotated[str, typer.Option(help="The model's name in Triton.")],
    backend: Annotated[Backend, typer.Option(help="The Triton backend to build for.")],
    out: Annotated[Path, typer.Option(help="The model repository.", file_okay=False)],
    task: Annotated[
        Task | None, typer.Option(help="What the model does.", show_default="detected")
    ] = None,
    precision: Annotated[Precision, typer.Option(help="Of weights and arithmetic.")] = "fp32",
    scale: Scale = 1.0,
    alpha: Alpha = None,
    skip: Skip = None,
    max_batch_size: Annotated[int, typer.Option(help="The largest batch in a request.")] = 8,
    max_sequence_length: Annotated[
        int | None, typer.Option(help="The most tokens in a text.", show_default="from the base")
    ] = None,
    max_image_size: Annotated[
        int | None,
        typer.Option(help="A UNet's longest side, in pixels.", show_default="from the base"),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a model of this name.")] = False,
) -> None:
    """Merge an adapter into its base and write the model into a Triton repository."""
    from triton_lora.api.adapter import check_name

    check_name(name)
    options = merge_options(scale, alpha, skip)
    engine = _engine_settings(
        backend=backend,
        precision=precision,
        max_batch_size=max_batch_size,
        max_sequence_length=max_sequence_length,
        max_image_size=max_image_size,
    )
    # By default SIGTERM runs no clean-up, and would leave a partial model in the repository.
    on_termination = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _build(base, adapter, task, options, backend, engine, out / name, force)
    except ModuleNotFoundError as error:
        raise Refusal(
            "MissingLibrary",
            f"This build needs {error.name}. Run: pip install 'triton-lora-operator[build]'",
        ) from error
    except OSError as error:
        raise Outage("DiskError", f"The model could not be written: {error}") from error
    finally:
        signal.signal(signal.SIGTERM, on_termination)
    print(out / name)


def _build(
    base: str,
    adapter: str,
    task: Task | None,
    options: MergeOptions,
    backend: Backend,
    engine: EngineSettings,
    target: Path,
    force: bool,
) -> None:
    from triton_lora.adapters.checkpoint import read_base_index
    from triton_lora.artifacts.probes import is_conclusive
    from triton_lora.builder.backends.tensorrt import import_tensorrt
    from triton_lora.builder.build import build_model
    from triton_lora.builder.export_cache import cached_export
    from triton_lora.builder.fit import check_fit
    from triton_lora.builder.repository import gather, new_model
    from triton_lora.builder.sources import local_copy
    from triton_lora.clients.triton_config import model_config_text

    if backend == "tensorrt":
        import_tensorrt()  # fails now, instead of after the export
    with (
        new_model(target.parent, target.name, replace=force) as model,
        local_copy(adapter, kind="adapter") as adapter_files,
        local_copy(base, kind="base") as base_files,
    ):
        index = read_base_index(base_files.path)
        fit, notes = check_fit(index, adapter_files.path, options, task, engine)
        for note in (*adapter_files.notes, *notes):
            _report(f"note: {note}")
        _report(f"The adapter fits the base, for {fit.task}")
        recipe = Recipe(
            base=base_files.digest,
            adapter=adapter_files.digest,
            options=options,
            fit=fit,
            engine=engine,
        )
        export = cached_export(base_files.path, recipe, _report)
        _report(f"Merging, and building for {backend} in {engine.precision}")
        built = build_model(export, index, adapter_files.path, options, engine, model / "1")
        if not is_conclusive(built.probes):
            _report(
                f"note: The adapter's effect is below the noise of {engine.precision} on a GPU."
            )
        gather(built.files, model / "1")
        config = model_config_text(target.name, backend, built.signature, ServingSettings())
        (model / "config.pbtxt").write_text(config)


def _engine_settings(**values: Any) -> EngineSettings:
    try:
        return EngineSettings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0]).replace("_", "-")
        raise Refusal("InvalidOptions", f"--{option}: {first['msg']}.") from error


def _report(message: str) -> None:
    typer.echo(message, err=True)
