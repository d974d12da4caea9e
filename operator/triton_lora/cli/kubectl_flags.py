"""kubectl's flags, for every command that talks to a cluster.

Every command imports this at its start, so what is heavy loads only in `run`.
"""

import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

import typer

if TYPE_CHECKING:
    from triton_lora.plugin.cluster import Cluster

T = TypeVar("T")

_PANEL = "Cluster"

Namespace = Annotated[
    str | None,
    typer.Option("--namespace", "-n", help="The default is the context's.", rich_help_panel=_PANEL),
]
AllNamespaces = Annotated[
    bool,
    typer.Option("--all-namespaces", "-A", help="Look in every namespace.", rich_help_panel=_PANEL),
]
Context = Annotated[
    str | None,
    typer.Option("--context", help="The kubeconfig's context to use.", rich_help_panel=_PANEL),
]
Kubeconfig = Annotated[
    Path | None,
    typer.Option(
        "--kubeconfig",
        help="The default is $KUBECONFIG, or ~/.kube/config.",
        rich_help_panel=_PANEL,
    ),
]
Format = Literal["json", "yaml"]
Output = Annotated[Format | None, typer.Option("--output", "-o", help="Print this, for programs.")]


def run(
    work: Callable[["Cluster"], Awaitable[T]],
    kubeconfig: Path | None,
    context: str | None,
    namespace: str | None,
) -> T:
    """Connects, does the work and closes. What goes wrong is raised as a TritonLoraError."""
    import asyncio

    from triton_lora.plugin.cluster import connected

    async def connect_and_work() -> T:
        async with connected(kubeconfig, context, namespace) as cluster:
            return await work(cluster)

    return asyncio.run(connect_and_work())


def print_as(output: Format, data: object) -> None:
    if output == "json":
        print(json.dumps(data, indent=2), flush=True)
    else:
        import yaml

        print(yaml.safe_dump(data, sort_keys=False, width=100), end="", flush=True)
