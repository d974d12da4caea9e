"""Whether the pool has the key and the TLS that Triton's flags ask for. No key is ever shown."""

import re
from typing import NamedTuple

from triton_lora.api.pool import PoolSpec
from triton_lora.plugin.doctor.command_line import CommandLine, hidden
from triton_lora.plugin.doctor.findings import Finding, Result

_GRPC, _HTTP = "--grpc-restricted-protocol", "--http-restricted-api"
_CALLED_BY_THE_OPERATOR = {"health", "inference", "model-config", "model-repository", "statistics"}
_RESTRICTION = re.compile(r"([-a-z,]+):([^=]+)=(.*)", re.DOTALL)


class _Restriction(NamedTuple):
    apis: set[str]
    header: str
    is_literal: bool


def check_access(line: CommandLine, pool: PoolSpec) -> list[Finding]:
    """Has nothing to say about what neither Triton nor the pool asks for."""
    return [each for each in (_restricted_api(line, pool), _tls(line, pool)) if each]


def _restricted_api(line: CommandLine, pool: PoolSpec) -> Finding | None:
    def finding(result: Result, message: str, fix: str | None = None) -> Finding:
        return Finding(check="restricted API", result=result, message=message, fix=fix)

    grpc, http = _restrictions(line, _GRPC), _restrictions(line, _HTTP)
    spec = pool.restricted_api
    if not (spec or grpc or http):
        return None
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
        if not line.is_whole:
            return hidden("restricted API", flag)
        message = f"Any client may load and unload models over {protocol}."
        return finding("warning", message, f"Start Triton with {flag}=model-repository:NAME=KEY.")
    if any(each.is_literal for each in (*grpc, *http)):
        message = "The key stands in the pod's spec, for all who may read pods."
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
        return Finding(check=check, result="pass", message="Both sides use it for gRPC.")
    return Finding(check=check, result="fail", message=message, fix=fix)
