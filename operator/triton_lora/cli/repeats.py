"""Makes a second adapter, base or strength a usage error. Typer would silently keep the last."""

from typing import Any

import typer
from typer.core import TyperCommand

# Repeating one of these looks like a stack. For other options the last counts, as scripts expect.
_ONLY_ONCE = {"--adapter", "--base", "--scale", "--alpha"}
_FIXES = {"--adapter": "Adapters cannot be stacked: merge one, and use the result as the base."}


class NoRepeats(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for option in given:
            is_lost = _ONLY_ONCE.intersection(option.opts) and not option.multiple
            if is_lost and not ctx.resilient_parsing and given.count(option) > 1:
                fix = _FIXES.get(option.opts[0], "Give it once.")
                message = f"it is given more than once. {fix}"
                raise typer.BadParameter(message, ctx, param_hint=option.opts[0])
        return super().parse_args(ctx, args)


def refuse_repeats(app: typer.Typer) -> None:
    """Applies NoRepeats to all commands of the app and of its groups."""
    for command in app.registered_commands:
        command.cls = NoRepeats
    for group in app.registered_groups:
        if group.typer_instance:
            refuse_repeats(group.typer_instance)
