"""How the demo looks."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import yaml
from rich.console import Console
from rich.live import Live
from rich.padding import Padding
from rich.spinner import Spinner
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from triton_lora.api.model import Json
from triton_lora.sandbox.traffic import PROTOCOLS, Traffic


class Screen:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False)
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def heading(self, text: str) -> None:
        self._console.print()
        self._console.rule(Text(text, "bold"), align="left")

    def say(self, text: str, style: str = "") -> None:
        self._console.print(text, style=style)

    def command(self, command: str, output: str) -> None:
        self._console.print(f"$ {command}", style="bold cyan")
        self._console.print(output.rstrip(), soft_wrap=True)

    def manifests(self, *objects: Json) -> None:
        text = yaml.safe_dump_all(objects, sort_keys=False).rstrip()
        syntax = Syntax(text, "yaml", theme="ansi_dark", background_color="default")
        self._console.print(Padding(syntax, (0, 0, 0, 2), expand=False))

    def progress(self, reason: str, message: str, style: str) -> None:
        line = Table.grid(padding=(0, 2))
        for width in (6, 16, None):
            line.add_column(width=width, overflow="fold")
        line.add_row(f"{self.seconds:4.0f} s", Text(reason, style), Text(message))
        self._console.print(line)

    @contextmanager
    def busy(self, describe: Callable[[], str]) -> Iterator[None]:
        spinner = Spinner("dots")

        def render() -> Spinner:
            spinner.update(text=Text(describe(), "dim"))
            return spinner

        if not self._console.is_terminal:
            yield
            return
        with Live(console=self._console, get_renderable=render, transient=True):
            yield

    def tally(self, traffic: Traffic) -> None:
        revisions = sorted(traffic.totals())
        table = Table("", *(f"answered by {each}" for each in revisions), "failed or wrong")
        for protocol in PROTOCOLS:
            counts = [traffic.answers[protocol, revision] for revision in revisions]
            failed = sum(failure.startswith(protocol) for failure in traffic.failures)
            table.add_row(protocol, *(f"{count:,}" for count in (*counts, failed)))
        self._console.print(table)
