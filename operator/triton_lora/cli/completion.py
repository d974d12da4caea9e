"""Shell completion. If the cluster is slow or refuses, it offers nothing and prints no error."""

import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer

from triton_lora.errors import TritonLoraError

_SECONDS = 5
_TAKE_FILES = ("--kubeconfig", "--filename", "-f")
_LOCAL_COMMANDS = {"merge", "build", "pack", "export", "inspect", "sandbox"}
# Cobra's directives.
_OFFER_FILES, _OFFER_NO_FILES = 0, 4


def adapter_names(ctx: typer.Context, incomplete: str) -> list[str]:
    return _names(ctx, "loraadapters", incomplete)


def pool_names(ctx: typer.Context, incomplete: str) -> list[str]:
    return _names(ctx, "tritonpools", incomplete)


def namespaces(ctx: typer.Context) -> list[str]:
    return [each["metadata"]["name"] for each in _listed(ctx, "namespaces")]


def contexts(ctx: typer.Context) -> list[str]:
    with suppress(TritonLoraError, ImportError):
        from triton_lora.kube.kubeconfig import context_names

        return context_names(_kubeconfig(ctx))
    return []


def revision_ids(ctx: typer.Context) -> list[tuple[str, str]]:
    # While an option lacks its value, the parser leaves the arguments unassigned.
    name = str(ctx.params.get("name") or next(iter(ctx.args), "")).rpartition("/")[2]
    found = (each for each in _listed(ctx, "loraadapters") if each["metadata"]["name"] == name)
    status = next(found, {}).get("status", {})
    candidate, history = [status.get("candidate")], status.get("history", [])
    offered = {"undo": history, "logs": candidate + history}.get(ctx.info_name or "", candidate)
    return [(each["id"], each["source"].partition("?")[0]) for each in offered if each]


def _names(ctx: typer.Context, plural: str, incomplete: str) -> list[str]:
    kind, slash, _ = incomplete.rpartition("/")
    return [kind + slash + each["metadata"]["name"] for each in _listed(ctx, plural)]


def _kubeconfig(ctx: typer.Context) -> Path | None:
    return Path(given) if (given := ctx.params.get("kubeconfig")) else None


def _listed(ctx: typer.Context, plural: str) -> list[dict[str, Any]]:
    import asyncio

    async def read() -> list[dict[str, Any]]:
        from triton_lora.api.model import API_VERSION
        from triton_lora.kube.client import Kind
        from triton_lora.plugin.cluster import connected

        where = (_kubeconfig(ctx), ctx.params.get("context"), ctx.params.get("namespace"))
        async with asyncio.timeout(_SECONDS), connected(*where) as cluster:
            if plural == "namespaces":
                return await cluster.kube.list(Kind("v1", plural), None)
            return await cluster.kube.list(Kind(API_VERSION, plural), cluster.namespace)

    with suppress(TritonLoraError, TimeoutError, ImportError):
        return asyncio.run(read())
    return []


def answer_kubectl(app: Callable[..., object], words: Sequence[str]) -> None:
    """Completes kubectl's words so far. It prints a line for each choice, and then a directive."""
    *before, last = words or [""]
    line = f"{shlex.join(['triton-lora', *before])} {last and shlex.quote(last)}"
    # Typer's answer for fish has the form that kubectl reads: the value, a tab and the help.
    os.environ |= {
        "_TRITON_LORA_COMPLETE": "complete_fish",
        "_TYPER_COMPLETE_FISH_ACTION": "get-args",
        "_TYPER_COMPLETE_ARGS": line,
    }
    with suppress(SystemExit):
        app(args=[], prog_name="triton-lora")
    flag = last.partition("=")[0] if "=" in last else "".join(before[-1:])
    takes_file = flag in _TAKE_FILES and not (flag == "-f" and "logs" in before)
    is_local = bool(_LOCAL_COMMANDS & {*before[:1]})
    print(f":{_OFFER_FILES if takes_file or is_local else _OFFER_NO_FILES}")
