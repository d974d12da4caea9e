"""Prints what the checks found."""

from rich.text import Text

from triton_lora.backends.checks import Finding, Result
from triton_lora.decide.state import some
from triton_lora.plugin.text import columns, plain, section

_LABELS: dict[Result, tuple[str, str]] = {
    "pass": ("ok", "green"),
    "warning": ("warning", "yellow"),
    "fail": ("FAILED", "bold red"),
    "unknown": ("not checked", "cyan"),
}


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
