"""`triton-lora logs`, `plan` and `doctor`."""

from typing import Annotated, Literal

import typer

from triton_lora.cli import kubectl_flags as flags
from triton_lora.cli.completion import pool_names, revision_ids
from triton_lora.cli.kubectl_flags import AllNamespaces, Output

StoreEndpoint = Annotated[
    str | None, typer.Option(metavar="URL", help="Reach the store here, as through a port-forward.")
]


@flags.on_cluster
def logs(
    where: flags.Where,
    name: flags.AdapterName,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Follow each Job in turn, until none is left.")
    ] = False,
    revision: Annotated[
        str | None, typer.Option(help="The builds of this revision.", autocompletion=revision_ids)
    ] = None,
    endpoint: StoreEndpoint = None,
) -> None:
    """Print the log of an adapter's running Job, or of its last one."""
    from triton_lora.plugin.logs import Logs

    name = flags.adapter_name(name)
    where.run(lambda cluster: Logs(cluster, name, endpoint).show(revision, follow))


@flags.on_cluster
def plan(
    where: flags.Where,
    filename: Annotated[
        list[str],
        typer.Option(
            "--filename", "-f", metavar="FILE|DIR|-", help="YAML or JSON manifests. Repeatable."
        ),
    ],
    recursive: Annotated[
        bool, typer.Option("--recursive", "-R", help="Read folders within folders too.")
    ] = False,
    endpoint: StoreEndpoint = None,
    output: Annotated[
        Literal["json", "yaml", "markdown"] | None,
        typer.Option("--output", "-o", help="For programs, or markdown for a pull request."),
    ] = None,
) -> None:
    """Show the builds and memory that manifests would need. Exits with 1 if they would stall."""
    from triton_lora.plugin.plan.manifests import read_documents
    from triton_lora.plugin.plan.survey import make_plan
    from triton_lora.plugin.plan.view import plan_lines, plan_markdown
    from triton_lora.plugin.text import show

    with flags.failure_printed_as(output):
        documents = read_documents(filename, recursive)
        result = where.run(lambda at: make_plan(at, documents, bool(where.namespace), endpoint))
    if output == "markdown":
        print(plan_markdown(result))
    elif output:
        flags.print_as(output, result.to_json())
    else:
        show(plan_lines(result))
    raise typer.Exit(0 if result.ok else 1)


@flags.on_cluster
def doctor(
    where: flags.Where,
    pool: Annotated[
        str | None,
        typer.Argument(help="A TritonPool. Without one, all.", autocompletion=pool_names),
    ] = None,
    all_namespaces: AllNamespaces = False,
    output: Output = None,
) -> None:
    """Check the operator, the Triton pods and the store. Exits with 1 if a check fails."""
    from triton_lora.api.pool import TritonPool
    from triton_lora.plugin.cluster import name_in
    from triton_lora.plugin.doctor.examine import examine, report
    from triton_lora.plugin.text import show

    flags.refuse_name_with_all(pool, all_namespaces)
    with flags.failure_printed_as(output):
        name = pool and name_in(pool, TritonPool)
        findings = where.run(lambda cluster: examine(cluster, name, all_namespaces))
    is_ok = all(each.result != "fail" for each in findings)
    if output:
        flags.print_as(output, {"ok": is_ok, "checks": [each.to_json() for each in findings]})
    else:
        show(report(findings))
    raise typer.Exit(0 if is_ok else 1)
