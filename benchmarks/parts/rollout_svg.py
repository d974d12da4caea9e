"""Draws a recorded rollout. It has no background, and its colours suit a light and a dark one."""

import math
from collections import Counter
from dataclasses import dataclass
from xml.sax.saxutils import escape

FAILED = "failed"
_COLOURS = {"v1": "#3987e5", "v2": "#d9821a", FAILED: "#e5484d"}
_INK = "#747c86"
_WIDTH, _LEFT, _RIGHT = 760, 84, 748
_TOP, _BASELINE, _LANE = 62, 202, 16


@dataclass(frozen=True)
class Recording:
    seconds: list[Counter[str]]
    """The requests of each second, by the revision that answered or as failed."""
    commands: list[tuple[float, str]]
    events: list[tuple[float, str]]
    """The operator's Events, by their reasons."""


def draw(recording: Recording) -> str:
    step = (_RIGHT - _LEFT) / len(recording.seconds)
    lanes = list(dict.fromkeys(reason for _, reason in recording.events))
    bottom = _BASELINE + _LANE * (len(lanes) + 1)
    parts = [*_legend(sum(recording.seconds, Counter())), *_bars(recording.seconds, step)]
    for number, reason in enumerate(lanes, start=1):
        y = _BASELINE + _LANE * number
        parts += [_line(_LEFT, y, _RIGHT, y, 0.2), _text(_LEFT - 8, y + 4, reason, "end")]
        times = (time for time, each in recording.events if each == reason)
        parts += [f'<circle cx="{_LEFT + time * step:.1f}" cy="{y}" r="3"/>' for time in times]
    for time, command in recording.commands:
        x = _LEFT + time * step
        parts += [_line(x, _TOP - 22, x, bottom - 6, 0.8), _text(x + 4, _TOP - 12, command)]
    for second in range(0, len(recording.seconds), 10):
        parts.append(_text(_LEFT + second * step, bottom + 8, f"{second} s", "middle"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 16}" '
        f'width="{_WIDTH}" role="img" font-family="sans-serif" font-size="12" fill="{_INK}">\n'
        "<title>Requests per second by revision, and the operator's Events</title>\n"
        + "".join(f"{part}\n" for part in parts)
        + "</svg>\n"
    )


def _legend(totals: Counter[str]) -> list[str]:
    parts = [_text(_LEFT, 18, "Requests per second")]
    for number, (name, colour) in enumerate(_COLOURS.items()):
        x = _RIGHT - 425 + 175 * number
        label = name if name == FAILED else f"answered by {name}"
        parts.append(f'<rect x="{x}" y="8" width="11" height="11" fill="{colour}"/>')
        parts.append(_text(x + 16, 18, f"{totals[name]:,} {label}"))
    return parts


def _bars(seconds: list[Counter[str]], step: float) -> list[str]:
    top = 20 * math.ceil(max(each.total() for each in seconds) / 20)
    scale = (_BASELINE - _TOP) / top
    parts = []
    for count in (0, top // 2, top):
        y = _BASELINE - count * scale
        parts += [_line(_LEFT, y, _RIGHT, y, 0.3), _text(_LEFT - 8, y + 4, str(count), "end")]
    floors = [float(_BASELINE)] * len(seconds)
    for name, colour in _COLOURS.items():
        path = ""
        for second, counts in enumerate(seconds):
            if height := counts[name] * scale:
                x, y = _LEFT + (second + 0.05) * step, floors[second]
                path += f"M{x:.1f} {y:.1f}v-{height:.1f}h{step * 0.9:.1f}v{height:.1f}z"
                floors[second] -= height
        parts += [f'<path fill="{colour}" d="{path}"/>'] if path else []
    return parts


def _line(x1: float, y1: float, x2: float, y2: float, opacity: float) -> str:
    path = f"M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}"
    return f'<path d="{path}" stroke="{_INK}" opacity="{opacity}"/>'


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'
