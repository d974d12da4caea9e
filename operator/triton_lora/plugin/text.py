"""Formats text for people. What comes from a cluster or a file is never read as markup."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import zip_longest
from pathlib import Path

from rich.console import Console
from rich.text import Text

from triton_lora.api.model import Json
from triton_lora.api.recipe import ANY_TARGET, Target
from triton_lora.api.rollout import RolloutStep

Cell = str | Text | None
# What starts markup, HTML, a formula, an emoji or an automatic link.
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#$]|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def plain(text: str, style: str = "") -> Text:
    spaced = (" " if each.isspace() else each for each in text)
    return Text("".join(e if e.isprintable() else ascii(e)[1:-1] for e in spaced), style)


def columns(rows: Iterable[Sequence[Cell]], *header: str) -> list[Text]:
    """Aligns the rows as kubectl does. Nothing is cut, and `-` stands for no value."""
    table = [[_cell(each) for each in row] for row in rows]
    if table and header:
        table.insert(0, [plain(each, "bold") for each in header])
    widths = [max(e.cell_len for e in column) for column in zip_longest(*table, fillvalue=Text())]
    lines = []
    for row in table:
        line = Text()
        for cell, width in zip(row, widths, strict=False):
            line += cell + " " * (width - cell.cell_len + 2)
        line.rstrip()
        lines.append(line)
    return lines


def _cell(value: Cell) -> Text:
    return value if isinstance(value, Text) else plain("-" if value is None else value)


def section(title: str, lines: Sequence[Text]) -> list[Text]:
    return [Text(), plain(title, "bold"), *(Text("  ") + each for each in lines)] if lines else []


def show(lines: Iterable[Text]) -> None:
    Console(soft_wrap=True).print(Text("\n").join(lines))


def tell(message: str) -> None:
    """Prints to standard error, so that standard output stays clean for programs."""
    print(plain(message).plain, file=sys.stderr, flush=True)


def program() -> str:
    """Returns the command as the user typed it."""
    return "kubectl triton-lora" if Path(sys.argv[0]).name.startswith("kubectl") else "triton-lora"


def span(time: timedelta) -> str:
    minutes, seconds = divmod(max(0, int(time.total_seconds())), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = list(zip((days, hours, minutes, seconds), "dhms", strict=True))
    first = next((index for index, (count, _) in enumerate(parts) if count), 3)
    return "".join(f"{n}{unit}" for n, unit in parts[first : first + 2] if n) or "0s"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def short_digest(digest: str) -> str:
    return digest[: len("sha256:") + 12]


def public_address(uri: str) -> str:
    """Hides the query of an https:// address, which often holds a signature."""
    return f"{uri.partition('?')[0]}?..." if uri.startswith("https://") and "?" in uri else uri


def target_name(target: Target) -> str:
    if target.image == ANY_TARGET.image:
        return "any image and GPU"
    return f"{target.image} on {target.gpu}" if target.gpu else target.image


def describe_step(step: RolloutStep) -> str:
    if step.analysis:
        limits = step.analysis.model_dump(
            by_alias=True, exclude_defaults=True, exclude={"duration"}
        )
        return f"analyse for {step.analysis.duration}" + (f" ({_shown(limits)})" if limits else "")
    if step.pause:
        return f"pause for {step.pause.duration}" if step.pause.duration else "pause until promoted"
    if isinstance(step.replicas, int):
        return f"switch {counted(step.replicas, 'replica')}"
    return f"switch {step.replicas} of the replicas"


def changes(before: Json, after: Json, prefix: str = "") -> list[tuple[str, str, str]]:
    """Returns (path, old, new) for each field that differs."""
    found = []
    for key in before | after:
        old, new, path = before.get(key), after.get(key), prefix + key
        if old == new:
            continue
        if isinstance(old, dict | None) and isinstance(new, dict | None) and (old or new):
            found += changes(old or {}, new or {}, f"{path}.")
        else:
            found.append((path, _shown(old, path), _shown(new, path)))
    return found


def _shown(value: object, path: str = "") -> str:
    if isinstance(value, list):
        if path == "rollout.steps":
            value = [describe_step(RolloutStep.model_validate(each)) for each in value]
        return f"[{'; '.join(map(_shown, value))}]"
    if isinstance(value, dict) and value:
        return ", ".join(f"{key}: {_shown(each)}" for key, each in value.items())
    if isinstance(value, str):
        return public_address(value)
    return "unset" if value is None else json.dumps(value)


def escaped(text: str) -> str:
    """Returns Markdown that shows the text as it is, on one line."""
    text = _MARKUP.sub(r"\\\g<0>", plain(text).plain)
    # GitHub links @name and #1 even after a backslash, but not across a zero-width space.
    return re.sub("[@#]", r"\g<0>&#8203;", text)
