"""The `triton-lora` command."""

import sys

import typer

from triton_lora.cli import cluster, sandbox
from triton_lora.cli.build import build
from triton_lora.cli.inspect import inspect
from triton_lora.cli.merge import merge
from triton_lora.cli.process import trim_start_and_exit
from triton_lora.errors import TritonLoraError

app = typer.Typer(
    help="Take LoRA adapters to verified traffic on NVIDIA Triton.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(merge)
app.command()(build)
app.command()(inspect)
app.command()(sandbox.demo)
app.add_typer(sandbox.app, name="sandbox")
for internal in (cluster.operator, cluster.job, cluster.crds):
    app.command(hidden=True)(internal)


def main() -> None:
    trim_start_and_exit()
    try:
        app()
    except TritonLoraError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except ModuleNotFoundError as error:
        is_for_plugin = (error.name or "").partition(".")[0] in ("aiohttp", "kubernetes")
        extra = "[plugin], or with [sandbox]" if is_for_plugin else "[sandbox]"
        print(
            f"error: this command needs {error.name}, which is not installed: install "
            f"triton-lora-operator with the extra {extra}, which brings everything.",
            file=sys.stderr,
        )
        sys.exit(1)
