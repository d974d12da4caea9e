"""`triton-lora merge`: a merged checkpoint, with no cluster and no torch."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from triton_lora.api.recipe import MergeOptions, Precision
from triton_lora.cli.process import cleaning_up_when_terminated
from triton_lora.errors import Refusal

Scale = Annotated[float, typer.Option(help="The adapter's strength: 1 is as it was trained.")]
AllowOtherBase = Annotated[
    bool,
    typer.Option("--allow-other-base", help="Even if the adapter's config names another model."),
]
Alpha = Annotated[
    float | None, typer.Option(help="The alpha of training, for a file that does not record it.")
]
Skip = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COMPONENT",
        help="Leave out the adapter's part for a component, such as text_encoder. Repeatable.",
    ),
]


def merge(
    base: Annotated[str, typer.Option(help="A model or a whole pipeline: a folder or an address.")],
    adapter: Annotated[str, typer.Option(help="A file, a folder, an archive or an address.")],
    out: Annotated[Path, typer.Option(help="The folder to write. It must be new or empty.")],
    scale: Scale = 1.0,
    alpha: Alpha = None,
    skip: Skip = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="The type to write: fp32, fp16 or bf16.", show_default="the base's"),
    ] = None,
    allow_other_base: AllowOtherBase = False,
) -> None:
    """Merge an adapter into its base, as a checkpoint that transformers or diffusers loads."""
    from triton_lora.builder.trained_on import require_trained_on
    from triton_lora.lora.merge import prepare_merge, require_free
    from triton_lora.sources import local_copy

    options, precision = merge_options(scale, alpha, skip), precision_of(dtype)
    require_free(out)
    with (
        cleaning_up_when_terminated(),
        local_copy(adapter, kind="adapter") as adapter_files,
        local_copy(base, kind="base") as base_files,
    ):
        if not allow_other_base:
            require_trained_on(adapter_files.path, options, base, base_files.path)
        prepared = prepare_merge(base_files.path, adapter_files.path, options)
        for note in prepared.notes:
            print(f"note: {note}", file=sys.stderr)
        with _progress_bar() as progress:
            survivals = prepared.write(out, progress, precision)
    changed = (
        f"{len(plan.updates)} tensors" + (f" of {name}" if name else "")
        for name, plan in prepared.plans.items()
    )
    print(f"Wrote {out}, with {' and '.join(changed)} changed.")
    for name, survival in survivals.items():
        print(f"{name and f'{name}: '}{survival}.")


def merge_options(scale: float, alpha: float | None, skip: list[str] | None) -> MergeOptions:
    names = sorted({name.strip().replace("-", "_") for s in skip or () for name in s.split(",")})
    try:
        return MergeOptions.model_validate(
            {"scale": scale, "alpha": alpha, "skipComponents": names or None}
        )
    except ValidationError as error:
        first = error.errors()[0]
        flag = str(first["loc"][0]).removesuffix("Components")
        raise Refusal("InvalidOptions", f"--{flag} {first['input']}: {first['msg']}.") from error


def precision_of(dtype: str | None) -> Precision | None:
    from triton_lora.lora.formats.dtypes import DTYPE_NAMES

    if dtype is None:
        return None
    for precision, name in DTYPE_NAMES.items():
        if dtype.strip().lower() in (precision, name):
            return precision
    raise Refusal("InvalidOptions", f"--dtype {dtype}: give float16, bfloat16 or float32.")


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("Merging"),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
