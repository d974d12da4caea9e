"""`triton-lora build`: what the Jobs do, into a local Triton repository."""

from pathlib import Path
from typing import Annotated

import typer

from triton_lora.api.recipe import EngineSettings
from triton_lora.cli import building
from triton_lora.cli.merge import AllowOtherBase, Alpha, Scale, Skip, merge_options


def build(
    base: Annotated[str, typer.Option(help="The base model: a folder, or an address.")],
    adapter: Annotated[str, typer.Option(help="The adapter: a file, a folder, or an address.")],
    name: Annotated[str, typer.Option(help="The model's name in Triton.")],
    backend: building.BackendOption,
    out: Annotated[Path, typer.Option(help="The model repository.", file_okay=False)],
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
    force: Annotated[bool, typer.Option("--force", help="Replace a model of this name.")] = False,
    mount_path: building.MountPath = None,
    llmapi: building.Llmapi = False,
) -> None:
    """Merge an adapter into its base and write the model into a Triton repository."""
    from triton_lora.export.contents import Contents

    engine = building.settings(
        EngineSettings,
        backend=backend,
        precision=precision,
        max_batch_size=max_batch_size,
        max_sequence_length=max_sequence_length,
        text_pairs=False if no_text_pairs else None,
        max_image_size=max_image_size,
    )
    contents = Contents(
        base,
        {name: adapter},
        engine,
        merge_options(scale, alpha, skip),
        task=task,
        llmapi=llmapi,
        stand_in=building.uses_stand_in(),
        allow_other_base=allow_other_base,
    )
    with building.building(contents):
        from triton_lora.export.repository import add_adapter

        add_adapter(contents, out, mount=mount_path, replace=force, report=building.report)
    print(out / name)
