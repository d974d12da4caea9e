"""The `triton-lora` command."""

import copy
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from triton_lora.cli import checks, cluster, sandbox, status, steering
from triton_lora.cli.building import build, export
from triton_lora.cli.completion import answer_kubectl
from triton_lora.cli.gateway import gateway
from triton_lora.cli.gc import gc
from triton_lora.cli.inspect import inspect
from triton_lora.cli.kubectl_flags import command_first
from triton_lora.cli.manifests import manifests
from triton_lora.cli.merge import merge
from triton_lora.cli.pack import pack
from triton_lora.cli.process import trim_start_and_exit
from triton_lora.errors import TritonLoraError

# Where one of these takes no stack, a repeat looks like one. For other options the last counts.
_ONLY_ONCE = {"--adapter", "--base", "--scale", "--alpha"}

app = typer.Typer(
    help="Take LoRA adapters to verified traffic on NVIDIA Triton.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class NoRepeats(TyperCommand):
    """Makes a second adapter, base or strength a usage error. Typer would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for option in given:
            is_lost = _ONLY_ONCE.intersection(option.opts) and not option.multiple
            if is_lost and not ctx.resilient_parsing and given.count(option) > 1:
                message = "it is given more than once. Give it once."
                raise typer.BadParameter(message, ctx, param_hint=option.opts[0])
        return super().parse_args(ctx, args)


def _refuse_repeats(app: typer.Typer) -> None:
    """Applies NoRepeats to all commands of the app and of its groups."""
    for command in app.registered_commands:
        command.cls = NoRepeats
    for group in app.registered_groups:
        if group.typer_instance:
            _refuse_repeats(group.typer_instance)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"triton-lora {version('triton-lora-operator')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


for local in (merge, build, pack, export, inspect, manifests, sandbox.demo):
    app.command()(local)
app.add_typer(sandbox.app, name="sandbox")
for command in (
    *(status.status, status.history, checks.logs),
    *(steering.promote, steering.abort, steering.retry, steering.undo),
    *(steering.suspend, steering.resume, checks.plan, checks.doctor, gc, steering.detach, gateway),
):
    app.command(rich_help_panel="On a cluster")(command)
for internal in (cluster.operator, cluster.job, cluster.sidecar, cluster.crds):
    app.command(hidden=True)(internal)
_refuse_repeats(app)


def _narrowed_to(names: list[str]) -> typer.Typer:
    """Returns the app with only the named command, since Typer takes a millisecond for each."""
    narrow, commands = copy.copy(app), app.registered_commands
    named = [each for each in commands if each.callback and each.callback.__name__ in names]
    narrow.registered_commands = named or commands
    return narrow


def main() -> None:
    trim_start_and_exit()
    try:
        is_plugin = os.path.basename(sys.argv[0]).startswith("kubectl")
        words = command_first(sys.argv[1:])
        _narrowed_to(words[:1])(words, prog_name="kubectl triton-lora" if is_plugin else None)
    except TritonLoraError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
    except ModuleNotFoundError as error:
        is_for_plugin = (error.name or "").partition(".")[0] in ("aiohttp", "celpy", "kubernetes")
        extra = "[plugin], or with [sandbox]" if is_for_plugin else "[sandbox]"
        print(
            f"error: this command needs {error.name}, which is not installed: install "
            f"triton-lora-operator with the extra {extra}, which brings everything.",
            file=sys.stderr,
        )
        sys.exit(1)


def complete_for_kubectl() -> None:
    trim_start_and_exit()
    *before, last = sys.argv[1:] or [""]
    answer_kubectl(app, [*command_first(before), last])
