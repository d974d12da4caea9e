"""The `triton-lora` command."""

import sys

import typer

from triton_lora.cli.build import build
from triton_lora.cli.inspect import inspect
from triton_lora.cli.merge import merge
from triton_lora.errors import TritonLoraError

app = typer.Typer(
    help="Take LoRA adapters to verified traffic on NVIDIA Triton.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(merge)
app.command()(build)
app.command()(inspect)


@app.callback()
def _root() -> None:
    pass


def main() -> None:
    try:
        app()
    except TritonLoraError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
