"""`triton-lora status` and `history`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from triton_lora.cli import kubectl_flags as flags
from triton_lora.cli.completion import adapter_names
from triton_lora.cli.kubectl_flags import AllNamespaces, Context, Kubeconfig, Namespace, Output

if TYPE_CHECKING:
    from rich.text import Text

    from triton_lora.plugin.cluster import Cluster
    from triton_lora.plugin.story import Story

Show = Callable[[list["Story"]], None]


def status(
    name: Annotated[
        str | None,
        typer.Argument(help="A LoraAdapter. Without one, all.", autocompletion=adapter_names),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Go on until it is rolled out or stalled.")
    ] = False,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Watch for at most this long, such as 30m."),
    ] = None,
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    output: Output = None,
) -> None:
    """Show how a rollout stands. Exits with 0 if rolled out, 1 if stalled, 3 if under way."""
    from triton_lora.plugin.screen import listing, screen
    from triton_lora.plugin.standing import EXIT_UNFINISHED
    from triton_lora.plugin.status import Teller, exit_code
    from triton_lora.plugin.text import program, show, tell

    flags.refuse_name_with_all(name, all_namespaces)
    adapter, seconds = name and flags.adapter_name(name), flags.seconds_in(timeout or "0")
    again = flags.repeated(kubeconfig, context, namespace)

    def lines(stories: list["Story"]) -> list["Text"]:
        if adapter:
            return screen(stories[0], datetime.now(UTC), program(), again)
        return listing(stories, all_namespaces) if stories else []

    def data(stories: list["Story"]) -> object:
        return stories[0].to_json() if adapter else {"items": [each.to_json() for each in stories]}

    async def work(cluster: "Cluster") -> int:
        teller = Teller(cluster, adapter, all_namespaces)
        place = "any namespace" if all_namespaces else f"the namespace {cluster.namespace}"
        none = f"There is no LoraAdapter in {place}."
        if watch or timeout:
            with _display(output, lines, data) as display:

                def update(stories: list["Story"]) -> None:
                    display(stories)
                    if not stories:
                        tell(none)

                code = await teller.watch(update, seconds)
            if code == EXIT_UNFINISHED:
                tell(f"The rollout has not ended within {timeout}, and goes on.")
            return code
        stories = await teller.once()
        if output:
            flags.print_as(output, data(stories))
        elif stories:
            show(lines(stories))
        else:
            tell(none)
        return exit_code(stories) if adapter else 0

    raise typer.Exit(flags.run(work, kubeconfig, context, namespace))


@contextmanager
def _display(
    output: flags.Format | None,
    lines: Callable[[list["Story"]], list["Text"]],
    data: Callable[[list["Story"]], object],
) -> Iterator[Show]:
    from rich.console import Console, Group
    from rich.live import Live

    from triton_lora.plugin.screen import headline
    from triton_lora.plugin.text import plain

    latest: list[list[Story]] = []
    said: dict[str, str] = {}

    def print_data(stories: list["Story"]) -> None:
        if output and [stories] != latest:
            if output == "yaml":
                print("---")
            flags.print_as(output, data(stories))
        latest[:] = [stories]

    def print_news(stories: list["Story"]) -> None:
        for story in stories:
            name, line = f"{story.namespace}/{story.name}", headline(story)
            if said.get(name) != line:
                print(plain(f"{datetime.now():%H:%M:%S} {name} {line}").plain, flush=True)
            said[name] = line

    def keep(stories: list["Story"]) -> None:
        latest[:] = [stories]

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
            yield keep


def history(
    name: flags.AdapterName,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    output: Output = None,
) -> None:
    """List an adapter's rollouts, newest first."""
    from triton_lora.api.adapter import LoraAdapter
    from triton_lora.plugin.history import entries_of, history_lines
    from triton_lora.plugin.text import show, tell

    name = flags.adapter_name(name)
    adapter = flags.run(lambda at: at.get(LoraAdapter, name), kubeconfig, context, namespace)
    entries = entries_of(adapter)
    if output:
        flags.print_as(output, {"items": [each.to_json() for each in entries]})
    elif entries:
        show(history_lines(entries, datetime.now(UTC)))
    else:
        tell(f"{name} has had no rollout yet.")
