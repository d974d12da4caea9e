"""`triton-lora promote`, `abort`, `retry`, `suspend`, `resume`, `undo` and `detach`."""

from typing import TYPE_CHECKING, Annotated

import typer

from triton_lora.cli import kubectl_flags as flags
from triton_lora.cli.completion import revision_ids
from triton_lora.cli.kubectl_flags import AdapterName, Output, Where

if TYPE_CHECKING:
    from triton_lora.api.commands import Command

Guard = Annotated[
    str | None,
    typer.Option(
        "--revision",
        help="Refuse unless the rollout is of this revision.",
        autocompletion=revision_ids,
    ),
]
Timeout = Annotated[
    str, typer.Option(metavar="TIME", help="How long to wait for the operator. 0 means no limit.")
]


@flags.on_cluster
def promote(
    where: Where,
    name: AdapterName,
    full: Annotated[bool, typer.Option("--full", help="Skip all remaining steps.")] = False,
    revision: Guard = None,
    timeout: Timeout = "30s",
    output: Output = None,
) -> None:
    """Pass the pause or the analysis that a rollout is at."""
    _give("promote", name, revision, timeout, where, output, full)


@flags.on_cluster
def abort(
    where: Where,
    name: AdapterName,
    revision: Guard = None,
    timeout: Timeout = "30s",
    output: Output = None,
) -> None:
    """Stop a rollout, and put every replica back. The spec stays as it is."""
    _give("abort", name, revision, timeout, where, output)


@flags.on_cluster
def retry(
    where: Where,
    name: AdapterName,
    revision: Guard = None,
    timeout: Timeout = "30s",
    output: Output = None,
) -> None:
    """Try a failed or aborted rollout again."""
    _give("retry", name, revision, timeout, where, output)


def _give(
    command: "Command",
    name: str,
    guard: str | None,
    timeout: str,
    where: Where,
    output: flags.Format | None,
    full: bool = False,
) -> None:
    from triton_lora.plugin.rollout_state import EXIT_UNFINISHED
    from triton_lora.plugin.screen import analysis_lines
    from triton_lora.plugin.steering import Request, give
    from triton_lora.plugin.summary import analysis_of
    from triton_lora.plugin.text import show, tell

    name, seconds = flags.adapter_name(name), flags.seconds_in(timeout)
    outcome = where.run(lambda cluster: give(cluster, name, Request(command, guard, full), seconds))
    analysis = analysis_of(outcome.progress) if command == "promote" else None
    if output:
        result = {"revision": outcome.revision, "acknowledged": outcome.is_acknowledged}
        figures = {"analysis": analysis.to_json()} if analysis else {}
        flags.print_as(output, {"name": name, "command": command, **result, **figures})
    if not outcome.is_acknowledged:
        tell(
            f"The request to {command} is recorded, but the operator has not acted on it within "
            f"{timeout}. It will when it runs, which `doctor` checks."
        )
        raise typer.Exit(EXIT_UNFINISHED)
    if not output:
        done = {"promote": "promoted", "abort": "aborted", "retry": "is tried again"}[command]
        what = f"revision {outcome.revision}" if outcome.revision else "the source"
        print(f"lora/{name}: {what} {done}{' past all steps' if full else ''}")
        if analysis:
            show(analysis_lines(analysis))


@flags.on_cluster
def suspend(where: Where, name: AdapterName, output: Output = None) -> None:
    """Hold the rollout under way, and start no other. The current revision keeps serving."""
    _set_suspended(name, True, where, output)


@flags.on_cluster
def resume(where: Where, name: AdapterName, output: Output = None) -> None:
    """Let a suspended adapter's rollouts go on."""
    _set_suspended(name, False, where, output)


def _set_suspended(name: str, suspended: bool, where: Where, output: flags.Format | None) -> None:
    from triton_lora.plugin.steering import set_suspended
    from triton_lora.plugin.text import tell

    name = flags.adapter_name(name)
    changed, owner = where.run(lambda cluster: set_suspended(cluster, name, suspended))
    if owner:
        tell(f"warning: {owner} sets spec.suspend, and its next sync will put it back.")
    if output:
        flags.print_as(output, {"name": name, "suspended": suspended, "changed": changed})
    elif changed:
        print(f"lora/{name} {'suspended' if suspended else 'resumed'}")
    else:
        print(f"lora/{name} is {'already' if suspended else 'not'} suspended")


@flags.on_cluster
def undo(
    where: Where,
    name: AdapterName,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="REVISION",
            help="The default is what served before the latest change.",
            autocompletion=revision_ids,
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Change nothing, and print the manifest for Git.")
    ] = False,
    keep_base: Annotated[
        bool,
        typer.Option("--keep-base", help="Go on even though the BaseModel has changed as well."),
    ] = False,
    output: Output = None,
) -> None:
    """Point the spec back at an earlier revision."""
    from triton_lora.plugin import undo as undoing
    from triton_lora.plugin.text import columns, plain, program, show, tell

    name = flags.adapter_name(name)
    result = where.run(lambda at: undoing.undo(at, name, to, keep_base, dry_run))
    command, again = program(), where.repeated()
    if dry_run or output:
        flags.print_as(output or "yaml", result.manifest)
    elif not result.changes:
        print(f"lora/{name} already asks for revision {result.revision}")
    else:
        goal = "revision" if result.is_exact else "the adapter of revision"
        rows = [(f"  {field}", f"{old} -> {new}") for field, old, new in result.changes]
        show([plain(f"lora/{name} goes back to {goal} {result.revision}"), *columns(rows)])
    for note in result.notes:
        tell(f"note: {note}")
    if result.owner and result.changes and not dry_run:
        tell(
            f"warning: {result.owner} owns this object, and its next sync will revert this. "
            f"Commit what this prints: {command} undo {name} --to {result.revision} --dry-run"
            f"{'' if result.is_exact else ' --keep-base'}{again}"
        )


@flags.on_cluster
def detach(
    where: Where,
    deployment: Annotated[
        str, typer.Argument(help="The operator's Deployment, in the namespace of -n.")
    ] = "triton-lora-operator",
    from_: Annotated[
        list[str] | None,
        typer.Option(
            "--from",
            metavar="NAMESPACE",
            help="The adapters' namespace, or * for all. By default, those that it serves.",
        ),
    ] = None,
) -> None:
    """Before an uninstall: stop the operator and take its finalizers off. Models go on serving."""
    from triton_lora.plugin import detach as plugin

    where.run(lambda cluster: plugin.detach(cluster, deployment, from_ or []))
