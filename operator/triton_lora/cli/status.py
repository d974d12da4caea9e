"""`triton-lora status` and `history`."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from triton_lora.cli import kubectl_flags as flags
from triton_lora.cli.completion import adapter_names
from triton_lora.cli.kubectl_flags import AllNamespaces, Output

if TYPE_CHECKING:
    from rich.text import Text

    from triton_lora.plugin.cluster import Cluster
    from triton_lora.plugin.summary import Summary


@flags.on_cluster
def status(
    where: flags.Where,
    name: Annotated[
        str | None,
        typer.Argument(help="A LoraAdapter. Without one, all.", autocompletion=adapter_names),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Go on until it is rolled out or stalled.")
    ] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Watch for at most this long, such as 30m.")
    ] = None,
    all_namespaces: AllNamespaces = False,
    output: Output = None,
) -> None:
    """Show the state of a rollout. Exits with 0 if rolled out, 1 if stalled, 3 if under way."""
    from triton_lora.plugin.rollout_state import EXIT_UNFINISHED
    from triton_lora.plugin.screen import listing, screen
    from triton_lora.plugin.status import StatusReader, exit_code
    from triton_lora.plugin.text import program, show, tell

    flags.refuse_name_with_all(name, all_namespaces)
    adapter, seconds = name and flags.adapter_name(name), flags.seconds_in(timeout or "0")

    def lines(summaries: list["Summary"]) -> list["Text"]:
        if adapter:
            return screen(summaries[0], datetime.now(UTC), program(), where.repeated())
        return listing(summaries, all_namespaces)

    def data(summaries: list["Summary"]) -> object:
        items = [each.to_json() for each in summaries]
        return items[0] if adapter else {"items": items}

    async def work(cluster: "Cluster") -> int:
        reader = StatusReader(cluster, adapter, all_namespaces)
        place = "any namespace" if all_namespaces else f"the namespace {cluster.namespace}"
        none = f"There is no LoraAdapter in {place}."
        if watch or timeout:
            with _display(output, lines, data) as display:

                def update(summaries: list["Summary"]) -> None:
                    display(summaries)
                    if not summaries:
                        tell(none)

                code = await reader.watch(update, seconds)
            if code == EXIT_UNFINISHED:
                tell(f"The rollout has not ended within {timeout}, and goes on.")
            return code
        summaries = await reader.once()
        if output:
            flags.print_as(output, data(summaries))
        elif summaries:
            show(lines(summaries))
        else:
            tell(none)
        return exit_code(summaries) if adapter else 0

    raise typer.Exit(where.run(work))


@contextmanager
def _display(
    output: flags.Format | None,
    lines: Callable[[list["Summary"]], list["Text"]],
    data: Callable[[list["Summary"]], object],
) -> Iterator[Callable[[list["Summary"]], None]]:
    from rich.console import Console, Group
    from rich.live import Live

    from triton_lora.plugin.screen import headline
    from triton_lora.plugin.text import plain

    latest: deque[list[Summary]] = deque(maxlen=1)
    said: dict[str, str] = {}

    def print_data(summaries: list["Summary"]) -> None:
        if output and summaries not in latest:
            if output == "yaml":
                print("---")
            flags.print_as(output, data(summaries))
        latest.append(summaries)

    def print_news(summaries: list["Summary"]) -> None:
        for summary in summaries:
            name, line = f"{summary.namespace}/{summary.name}", headline(summary)
            if said.get(name) != line:
                print(plain(f"{datetime.now():%H:%M:%S} {name} {line}").plain, flush=True)
            said[name] = line

    console = Console()
    if output:
        yield print_data
    elif not sys.stdout.isatty() or console.is_dumb_terminal:
        yield print_news
    else:
        # Drawn anew at each refresh, so that the times go on while nothing else does.
        def draw() -> Group:
            return Group(*(lines(latest[0]) if latest else ()))

        with Live(console=console, get_renderable=draw):
            yield latest.append


@flags.on_cluster
def history(where: flags.Where, name: flags.AdapterName, output: Output = None) -> None:
    """List an adapter's rollouts, newest first."""
    from triton_lora.api.adapter import LoraAdapter
    from triton_lora.plugin.history import entries_of, history_lines
    from triton_lora.plugin.text import show, tell

    name = flags.adapter_name(name)
    adapter = where.run(lambda at: at.get(LoraAdapter, name))
    entries = entries_of(adapter)
    if output:
        flags.print_as(output, {"items": [each.to_json() for each in entries]})
    elif entries:
        show(history_lines(entries, datetime.now(UTC)))
    else:
        tell(f"{name} has had no rollout yet.")
