"""What a check found."""

from collections.abc import Iterable
from typing import Literal

from rich.text import Text

from triton_lora.api.model import Model
from triton_lora.decide.state import some
from triton_lora.plugin.text import columns, plain, section

Result = Literal["pass", "warning", "fail", "unknown"]

_LABELS: dict[Result, tuple[str, str]] = {
    "pass": ("ok", "green"),
    "warning": ("warning", "yellow"),
    "fail": ("FAILED", "bold red"),
    "unknown": ("not checked", "cyan"),
}


class Finding(Model):
    check: str
    result: Result
    message: str
    fix: str | None = None
    pods: list[str] | None = None
    subject: str = ""
    """The operator, or a pool."""


def by_kind_of_pod(findings: Iterable[tuple[str, Finding]]) -> list[Finding]:
    """Forty pods of one Deployment make one finding."""
    pods: dict[Finding, list[str]] = {}
    for pod, finding in findings:
        pods.setdefault(finding, []).append(pod)
    return [finding.replace(pods=names) for finding, names in pods.items()]


def report(findings: list[Finding]) -> list[Text]:
    lines = []
    for subject in dict.fromkeys(each.subject for each in findings):
        rows = []
        mine = [each for each in findings if each.subject == subject]
        for each in mine:
            is_split = sum(other.check == each.check for other in mine) > 1
            where = f" ({some(each.pods)})" if each.pods and is_split else ""
            rows.append(
                [plain(*_LABELS[each.result]), plain(each.check), plain(each.message + where)]
            )
            if each.fix:
                rows.append([Text(), Text(), plain(f"Fix: {each.fix}", "bold")])
        lines += section(subject, columns(rows))
    words = {
        "pass": "passed",
        "warning": "with a warning",
        "fail": "failed",
        "unknown": "not checked",
    }
    counts = {word: sum(e.result == result for e in findings) for result, word in words.items()}
    summary = ", ".join(f"{count} {word}" for word, count in counts.items() if count)
    return [*lines[1:], Text(), plain(f"{summary}.")]
