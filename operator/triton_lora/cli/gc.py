"""`triton-lora gc`: the operator's clean-up of a store, shown or run by hand."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from triton_lora.api.model import DURATION_PATTERN
from triton_lora.cli import kubectl_flags as flags
from triton_lora.errors import Refusal

if TYPE_CHECKING:
    from triton_lora.api.model import Json
    from triton_lora.api.pool import TritonPool
    from triton_lora.plugin.cluster import Cluster

_ENDPOINT = r"https?://[-A-Za-z0-9._]+(:[0-9]{1,5})?/?|https?://\[[0-9A-Fa-f:]+\](:[0-9]{1,5})?/?"


@flags.on_cluster
def gc(
    where: flags.Where,
    pool: Annotated[
        str | None, typer.Argument(help="The TritonPool. The default is the namespace's only one.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would go, and change nothing.")
    ] = False,
    grace: Annotated[
        str | None, typer.Option(help="Override the pool's grace period, such as 1h or 0s.")
    ] = None,
    release: Annotated[
        list[str] | None,
        typer.Option(metavar="ADAPTER", help="Stop retaining the files of this deleted adapter."),
    ] = None,
    endpoint: Annotated[
        str | None, typer.Option(help="The store's S3 server, as this machine reaches it.")
    ] = None,
    output: flags.Output = None,
) -> None:
    """Remove from a pool's store what has been unused for the grace period."""
    if grace is not None and not (grace and re.fullmatch(DURATION_PATTERN, grace)):
        raise typer.BadParameter("write a duration such as 24h, 90m or 0s.", param_hint="--grace")
    if endpoint is not None and not re.fullmatch(_ENDPOINT, endpoint):
        message = "write an address such as http://localhost:9000."
        raise typer.BadParameter(message, param_hint="--endpoint")

    from triton_lora.store.gc.manual import Options, collect

    async def run(cluster: "Cluster") -> "Json":
        options = Options(dry_run, grace, release or [], endpoint)
        return (await collect(cluster.kube, await _pool(cluster, pool), options)).to_json()

    report = where.run(run)
    if output:
        flags.print_as(output, report)
    else:
        _print(report)


async def _pool(cluster: "Cluster", name: str | None) -> "TritonPool":
    from triton_lora.api.pool import TritonPool
    from triton_lora.plugin.cluster import name_in

    if name is not None:
        return await cluster.get(TritonPool, name_in(name, TritonPool))
    pools = await cluster.list(TritonPool)
    if len(pools) == 1:
        return pools[0]
    names = ", ".join(each.name for each in pools)
    problem = f"the TritonPools {names}: name one" if pools else "no TritonPool: check -n"
    raise Refusal("PoolUnclear", f"The namespace {cluster.namespace} has {problem}.")


def _print(report: "Json") -> None:
    from triton_lora.api.memory import format_size
    from triton_lora.plugin.text import counted

    items = report["items"]
    if items:
        print(f"{'STATE':8} {'SIZE':>8}  {'DUE':20}  PATH")
    for item in items:
        remarks = " ".join(filter(None, (item.get("note"), item.get("held"))))
        size, due = format_size(item["size"]), item.get("dueAt", "-")
        print(f"{item['state']:8} {size:>8}  {due:20}  {item['path']}  {remarks}".rstrip())
    if items:
        print()

    def total(*states: str) -> str:
        sizes = [item["size"] for item in items if item["state"] in states]
        return f"{counted(len(sizes), 'item')} ({format_size(sum(sizes))})"

    verb = "Would remove" if report["dryRun"] else "Removed"
    print(f"{verb} {total('Due', 'Removed')} from {report['store']}.")
    print(f"Unused, but kept for now: {total('Waiting', 'Held')}.", end=" ")
    print(f"The grace period is {report['gracePeriod']}.")
    if report["retained"]:
        print(f"Retained, until --release names them: {', '.join(report['retained'])}.")
    if blocked := report.get("blocked"):
        print(f"Nothing is collected. {blocked['message']}")
