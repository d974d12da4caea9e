"""`triton-lora merge`: a merged checkpoint, with no cluster and no torch."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ValidationError

from triton_lora.api.recipe import LARGEST_STACK, MergeOptions, Precision
from triton_lora.cli.process import cleaning_up_when_terminated
from triton_lora.errors import Refusal

if TYPE_CHECKING:
    from triton_lora.lora.stack import Entry

Scale = Annotated[float, typer.Option(help="The adapter's strength: 1 is as it was trained.")]
Adapters = Annotated[
    list[str],
    typer.Option(help="A file, a folder, an archive or an address. Repeat it for a stack."),
]
Scales = Annotated[
    list[float] | None,
    typer.Option(help="The strength: one for all adapters, or one for each.", show_default="1"),
]
Alphas = Annotated[
    list[float] | None,
    typer.Option(help="The alpha of training, for files that lack it: one for all, or for each."),
]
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
    adapter: Adapters,
    out: Annotated[Path, typer.Option(help="The folder to write. It must be new or empty.")],
    scale: Scales = None,
    alpha: Alphas = None,
    skip: Skip = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="The type to write: fp32, fp16 or bf16.", show_default="the base's"),
    ] = None,
    allow_other_base: AllowOtherBase = False,
) -> None:
    """Merge adapters into their base, as a checkpoint that transformers or diffusers loads."""
    from triton_lora.lora.merge import prepare_merge, require_free

    given, precision = stack_of(adapter, scale, alpha, skip), precision_of(dtype)
    require_free(out)
    with fetched(base, given, allow_other_base) as (folder, (first, *further)):
        prepared = prepare_merge(folder, first.path, first.options, *further)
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


def stack_of(
    adapters: list[str],
    scales: list[float] | None,
    alphas: list[float] | None,
    skip: list[str] | None,
) -> list[tuple[str, MergeOptions]]:
    """Pairs each adapter with its options."""
    count = len(adapters)
    if count > LARGEST_STACK:
        raise Refusal("InvalidOptions", f"A stack holds at most {LARGEST_STACK} adapters.")

    def for_each(flag: str, values: list[float] | None) -> Sequence[float | None]:
        if values and len(values) not in (1, count):
            fix = "once" if count == 1 else f"once, or once for each of the {count} adapters"
            raise typer.BadParameter(
                f"it is given {len(values)} times. Give it {fix}.", param_hint=flag
            )
        return values * (count // len(values)) if values else [None] * count

    given = zip(adapters, for_each("--scale", scales), for_each("--alpha", alphas), strict=True)
    return [
        (e, merge_options(1 if scale is None else scale, alpha, skip)) for e, scale, alpha in given
    ]


@contextmanager
def fetched(
    base: str, stack: list[tuple[str, MergeOptions]], allow_other_base: bool
) -> Iterator[tuple[Path, list["Entry"]]]:
    """Yields the base's folder and the stack's files."""
    from triton_lora.builder.trained_on import require_trained_on
    from triton_lora.lora.stack import Entry
    from triton_lora.sources import local_copy

    with cleaning_up_when_terminated(), ExitStack() as sources:
        entries = [
            Entry(sources.enter_context(local_copy(address, kind="adapter")).path, options)
            for address, options in stack
        ]
        folder = sources.enter_context(local_copy(base, kind="base")).path
        for entry in () if allow_other_base else entries:
            require_trained_on(*entry, base, folder)
        yield folder, entries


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
