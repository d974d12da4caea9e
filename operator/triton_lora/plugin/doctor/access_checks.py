"""Whether the pool has the key and the TLS that Triton's flags ask for. No key is ever shown."""

import re
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.pool import PoolSpec
from triton_lora.backends.checks import CommandLine, Finding, hidden
from triton_lora.decide.revision.allowed_sources import NOT_ALLOWED
from triton_lora.decide.state import some

_GRPC, _HTTP = "--grpc-restricted-protocol", "--http-restricted-api"
_CALLED_BY_THE_OPERATOR = {"health", "inference", "model-config", "model-repository", "statistics"}
_RESTRICTION = re.compile(r"([-a-z,]+):([^=]+)=(.*)", re.DOTALL)


class _Restriction(NamedTuple):
    apis: set[str]
    header: str
    is_literal: bool


def check_access(line: CommandLine, pool: PoolSpec, is_managed: bool) -> list[Finding]:
    """`is_managed` says that this Triton accepts the operator's loads."""
    return [each for each in (_restricted_api(line, pool, is_managed), _tls(line, pool)) if each]


def check_sources(adapters: Iterable[LoraAdapter], pool: str) -> list[Finding]:
    """Warns of adapters that are Ready, although no Job may read their source any more."""
    unread = {
        each.name: failure.message
        for each in adapters
        if each.status.pool == pool
        and (failure := each.status.source_failure)
        and failure.reason == NOT_ALLOWED
    }
    if not unread:
        return []
    message = f"No update can be read from the source of {some(sorted(unread))}."
    fix = unread[min(unread)]
    return [Finding("allowed sources", "warning", message, fix)]


def _restricted_api(line: CommandLine, pool: PoolSpec, is_managed: bool) -> Finding:
    finding = partial(Finding, "restricted API")
    grpc, http = _restrictions(line, _GRPC), _restrictions(line, _HTTP)
    spec = pool.restricted_api
    headers = {each.header for each in grpc if each.apis & _CALLED_BY_THE_OPERATOR}
    if len(headers) > 1:
        message = "The operator sends one key, and the APIs that it calls have several."
        return finding("fail", message, f"Name them all in one {_GRPC}.")
    if headers and headers != {spec and spec.header}:
        (header,) = headers
        message = f"Triton asks for the header {header}, which the operator does not send."
        return finding("fail", message, f"Set spec.restrictedApi, with `header: {header}`.")
    for flag, restrictions, protocol in ((_GRPC, grpc, "gRPC"), (_HTTP, http, "HTTP")):
        is_off = not line.is_on(f"--allow-{protocol.lower()}", default=True)
        if is_off or any("model-repository" in each.apis for each in restrictions):
            continue
        # Without a key, the operator's own loads could only work on an open API.
        if not line.is_whole and (spec or not is_managed):
            return hidden("restricted API", flag)
        message = f"Any client may unload models and load code of its own over {protocol}."
        fix = (
            "Set restrictedApi.enabled in the pool's chart, or start Triton with "
            f"{flag}=model-repository:NAME=KEY and set spec.restrictedApi."
        )
        return finding("fail", message, fix)
    if any(each.is_literal for each in (*grpc, *http)):
        message = "The key is written in the pod's spec, for all who may read pods."
        return finding("warning", message, "Write it as $(NAME) of a variable from the Secret.")
    return finding("pass", "Loading and unloading need the key, over HTTP and gRPC.")


def _restrictions(line: CommandLine, flag: str) -> list[_Restriction]:
    matches = filter(None, map(_RESTRICTION.fullmatch, line.given(flag)))
    return [_Restriction(set(e[1].split(",")), e[2], not e[3].startswith("$")) for e in matches]


def _tls(line: CommandLine, pool: PoolSpec) -> Finding | None:
    check, is_mutual = "TLS", line.is_on("--grpc-use-ssl-mutual")
    is_on = is_mutual or line.is_on("--grpc-use-ssl")
    if pool.tls is None:
        if not is_on:
            return None
        message, fix = "Triton speaks TLS, and the operator does not.", "Set spec.tls."
    elif not is_on:
        if line.values("--grpc-use-ssl", "--grpc-use-ssl-mutual") is None:
            return hidden(check, "--grpc-use-ssl=true")
        message = "The operator speaks TLS, and Triton does not."
        fix = "Start Triton with --grpc-use-ssl=true and a certificate, or remove spec.tls."
    elif is_mutual and pool.tls.client_secret_ref is None:
        message = "Triton asks for a client certificate, and the operator has none."
        fix = "Set spec.tls.clientSecretRef."
    else:
        return Finding(check, "pass", "Both sides use it for gRPC.")
    return Finding(check, "fail", message, fix)
