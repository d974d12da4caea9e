"""What `doctor` and a backend's own checks share.

A backend may have a `doctor.py` with `check_pool(pool: BackendPool) -> list[Finding]`. `doctor`
calls it for each pool that has a base of that backend.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Literal

from triton_lora.api.containers import CommandLine, triton_container
from triton_lora.api.model import Json
from triton_lora.api.pool import PoolSpec
from triton_lora.api.recipe import Backend, Runtime
from triton_lora.router.signature import HTTP_THREADS

Result = Literal["pass", "warning", "fail", "unknown"]

_DEFAULT_THREADS = 8


@dataclass(frozen=True)
class Finding:
    check: str
    result: Result
    message: str
    fix: str | None = None
    pods: list[str] | None = None
    subject: str = ""
    """The operator, or a pool."""

    def to_json(self) -> Json:
        return {key: value for key, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class BackendPool:
    """A pool, as the checks of one backend see it."""

    spec: PoolSpec
    pods: Sequence[Json]
    images: Sequence[str]
    """Those of its pods and of `prebuildFor`."""
    ranks: int
    """The most GPUs that one of the backend's bases takes."""
    runtime: Runtime | None
    """What the operator uses in place of the backend's own runtime, if anything."""


def check_backend(backend: Backend, pool: BackendPool) -> list[Finding]:
    """Runs the backend's own checks, if it has any."""
    name = f"{__package__}.{backend.replace('-', '_')}.doctor"
    return list(import_module(name).check_pool(pool)) if find_spec(name) else []


def by_kind_of_pod(findings: Iterable[tuple[str, Finding]]) -> list[Finding]:
    """Merges equal findings, so that forty pods of one Deployment make one."""
    pods: dict[Finding, list[str]] = {}
    for pod, finding in findings:
        pods.setdefault(finding, []).append(pod)
    return [replace(finding, pods=names) for finding, names in pods.items()]


def hidden(check: str, flag: str) -> Finding:
    message = f"A script or a variable starts Triton, so look for {flag} in it."
    return Finding(check, "unknown", message)


def check_router(pool: BackendPool) -> list[Finding]:
    """Checks what every backend that generates text needs."""
    containers = {
        e["metadata"]["name"]: triton_container(e, pool.spec.grpc_port) for e in pool.pods
    }
    findings = by_kind_of_pod((pod, _http(CommandLine.of(e))) for pod, e in containers.items())
    if pool.spec.sidecar is None:
        message = "A language model is read from a local path, and the pool has no sidecar."
        fix = "Give the pods the sidecar, and set spec.sidecar."
        findings.append(Finding("LLM delivery", "fail", message, fix))
    return findings


def _http(line: CommandLine) -> Finding:
    """Checks Triton's HTTP endpoint, through which the router calls the engines."""
    check, flag = "LLM calls", f"--http-thread-count={HTTP_THREADS}"
    if not line.is_on("--allow-http", default=True):
        message = "Language models need Triton's HTTP endpoint, which is turned off."
        fix = "Remove --allow-http from its flags."
        return Finding(check, "fail", message, fix)
    given = line.values("--http-thread-count")
    if given is None or not all(each.isdecimal() for each in given):
        return hidden(check, flag)
    count = int(given[-1]) if given else _DEFAULT_THREADS
    if count >= HTTP_THREADS:
        return Finding(check, "pass", f"HTTP has {count} threads.")
    message = f"Every token passes through HTTP, whose thread count of {count} may drop some."
    return Finding(check, "warning", message, f"Start Triton with {flag}.")
