"""kubectl's flags, for every command that talks to a cluster.

Every command imports this at its start, so what is heavy loads only in `Where.run`.
"""

import json
import shlex
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer

from triton_lora.cli.completion import adapter_names, contexts, namespaces
from triton_lora.errors import TritonLoraError

if TYPE_CHECKING:
    from triton_lora.plugin.cluster import Cluster

T = TypeVar("T")

_PANEL = "Cluster"
_ALL = ("--all-namespaces", "-A")

Namespace = Annotated[
    str | None,
    typer.Option(
        "--namespace",
        "-n",
        help="The default is the context's.",
        autocompletion=namespaces,
        rich_help_panel=_PANEL,
    ),
]
AllNamespaces = Annotated[
    bool, typer.Option(*_ALL, help="Look in every namespace.", rich_help_panel=_PANEL)
]
Context = Annotated[
    str | None,
    typer.Option(
        help="The kubeconfig's context to use.", autocompletion=contexts, rich_help_panel=_PANEL
    ),
]
Kubeconfig = Annotated[
    Path | None,
    typer.Option(help="The default is $KUBECONFIG, or ~/.kube/config.", rich_help_panel=_PANEL),
]
AdapterName = Annotated[
    str, typer.Argument(help="A LoraAdapter, as NAME or lora/NAME.", autocompletion=adapter_names)
]
Format = Literal["json", "yaml"]
Output = Annotated[Format | None, typer.Option("--output", "-o", help="Print this, for programs.")]


@dataclass(frozen=True)
class Where:
    """The flags that choose the cluster and the namespace."""

    namespace: Namespace = None
    context: Context = None
    kubeconfig: Kubeconfig = None

    def run(self, work: Callable[["Cluster"], Awaitable[T]]) -> T:
        """Connects, does the work and closes. What goes wrong is raised as a TritonLoraError."""
        import asyncio

        from triton_lora.plugin.cluster import connected

        async def connect_and_work() -> T:
            async with connected(self.kubeconfig, self.context, self.namespace) as cluster:
                return await work(cluster)

        return asyncio.run(connect_and_work())

    def repeated(self) -> str:
        """Returns the flags that were given, to append to a suggested command."""
        given = {"-n": self.namespace, "--context": self.context, "--kubeconfig": self.kubeconfig}
        return "".join(f" {flag} {shlex.quote(str(each))}" for flag, each in given.items() if each)


def on_cluster(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags of `Where`, which it receives as its first argument."""

    @wraps(command)
    def wrapper(namespace: Namespace, context: Context, kubeconfig: Kubeconfig, **own: Any) -> None:
        command(Where(namespace, context, kubeconfig), **own)

    # Typer reads a command's flags from its signature.
    _, *own = signature(command).parameters.values()
    vars(wrapper)["__signature__"] = Signature([*own, *signature(Where).parameters.values()])
    return wrapper


def adapter_name(argument: str) -> str:
    from triton_lora.api.adapter import LoraAdapter
    from triton_lora.plugin.cluster import name_in

    return name_in(argument, LoraAdapter)


def refuse_name_with_all(name: str | None, all_namespaces: bool) -> None:
    if name == "":
        raise typer.BadParameter("the name is empty. Leave it out to mean all.")
    if name and all_namespaces:
        raise typer.BadParameter("a name belongs to one namespace: give -n in place of -A.")


def seconds_in(timeout: str) -> float | None:
    """Parses --timeout. Returns None for 0, which means no limit."""
    from pydantic import TypeAdapter, ValidationError

    from triton_lora.api.model import Duration, parse_duration

    try:
        text = TypeAdapter(Duration).validate_python(timeout + "s" * timeout.isdecimal())
    except ValidationError as error:
        message = f"{timeout!r} is no length of time: write 90s, 10m or 1h30m."
        raise typer.BadParameter(message, param_hint="--timeout") from error
    return parse_duration(text).total_seconds() or None


def command_first(words: list[str]) -> list[str]:
    """Moves the command before kubectl's flags, which kubectl accepts on either side of it."""
    valued, at = ("-n", "--namespace", "--context", "--kubeconfig"), 0
    while at < len(words) and (words[at].startswith(valued) or words[at] in _ALL):
        at += 2 if words[at] in valued else 1
    return [words[at], *words[:at], *words[at + 1 :]] if at < len(words) else words


@contextmanager
def failure_printed_as(output: Format | Literal["markdown"] | None) -> Iterator[None]:
    """Prints an error in the output's format too, so that its reader always finds a verdict."""
    try:
        yield
    except TritonLoraError as error:
        if output == "markdown":
            from triton_lora.plugin.text import escaped

            print(f"### Failed\n\n{error.reason}: {escaped(error.message)}")
        elif output:
            print_as(output, {"ok": False, "reason": error.reason, "message": error.message})
        raise


def print_as(output: Format, data: object) -> None:
    if output == "json":
        print(json.dumps(data, indent=2), flush=True)
    else:
        import yaml

        print(yaml.safe_dump(data, sort_keys=False, width=100), end="", flush=True)
