"""What a Triton pod's spec shows: its flags, probe, hook and sidecar. No key is ever printed."""

import re
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import urlsplit

from triton_lora.api.containers import CommandLine, containers_of, is_sidecar, triton_container
from triton_lora.api.model import Json
from triton_lora.api.pool import PoolSpec, SidecarSpec, StoreSpec
from triton_lora.backends.checks import Finding, hidden
from triton_lora.identity.names import READINESS_MODEL
from triton_lora.record.format import FALLBACK_CONFIG_MAP

_PROBE_PATH = f"/v2/models/{READINESS_MODEL}/ready"
_REPOSITORY = re.compile(r"s3://((?:https?://)?(?P<server>[0-9A-Za-z.-]+:[0-9]+)/)?(?P<path>.*)")
_GRPC, _HTTP = "--grpc-restricted-protocol", "--http-restricted-api"
_CALLED_BY_THE_OPERATOR = {"health", "inference", "model-config", "model-repository", "statistics"}
_RESTRICTION = re.compile(r"([-a-z,]+):([^=]+)=(.*)", re.DOTALL)
_DEFAULT_PORT = str(SidecarSpec.model_fields["port"].default)


def check_pod(pod: Json, pool: PoolSpec, reported: str | None) -> list[Finding]:
    """`reported` is the pod's state in the pool's status."""
    container = triton_container(pod, pool.grpc_port)
    line = CommandLine.of(container)
    findings = [
        _control_mode(line, reported),
        _strict_readiness(line),
        _local_repository(pod, container) if pool.sidecar else _repository(line, pool.store),
        _sidecar(pod, pool),
        _self_filling(pod, pool),
        _restricted_api(line, pool, is_managed=reported == "Ready"),
        _tls(line, pool),
        _probe(container),
        _pre_stop(container, pod["spec"].get("terminationGracePeriodSeconds", 30)),
    ]
    return list(filter(None, findings))


def _control_mode(line: CommandLine, reported: str | None) -> Finding:
    check, flag = "control mode", "--model-control-mode=explicit"
    modes = line.values("--model-control-mode")
    if reported == "Ready" or (modes and modes[-1].lower() == "explicit"):
        return Finding(check, "pass", "Triton runs in explicit mode.")
    if modes is None and reported != "Misconfigured":
        return hidden(check, flag)
    message = "Triton is not in explicit mode, so it refuses every load."
    return Finding(check, "fail", message, f"Start Triton with {flag}.")


def _strict_readiness(line: CommandLine) -> Finding:
    check, flag = "strict readiness", "--strict-readiness=false"
    if line.values("--strict-readiness") is None:
        return hidden(check, flag)
    if not line.is_on("--strict-readiness", default=True):
        return Finding(check, "pass", "It is off.")
    message = "It is on, so one failed load marks the server unready for good."
    return Finding(check, "fail", message, f"Start Triton with {flag}.")


def _repository(line: CommandLine, store: StoreSpec) -> Finding:
    check, path = "model repository", store.uri.removeprefix("s3://").strip("/")
    url = urlsplit(store.endpoint or "")
    has_port = re.search(r":[0-9]+$", url.netloc)
    server = url.netloc if has_port else f"{url.netloc}:{443 if url.scheme == 'https' else 80}"
    expected = f"s3://{url.scheme}://{server}/{path}" if store.endpoint else f"s3://{path}"
    flag = f"--model-repository={expected}"
    if (values := line.values("--model-repository", "--model-store")) is None:
        return hidden(check, flag)
    parts = filter(None, map(_REPOSITORY.fullmatch, values))
    servers = [e["server"] for e in parts if re.sub("/+", "/", e["path"]).strip("/") == path]
    if (server if store.endpoint else None) in servers:
        return Finding(check, "pass", f"Triton reads {store.uri}.")
    message = f"Triton reads {', '.join(values) or 'no repository'}, and the store is {expected}."
    if servers:
        # One server may well have two names.
        fix = f"Unless both lead to one server, start Triton with {flag}."
        return Finding(check, "warning", message, fix)
    fix = f"Start Triton with {flag}, or correct the pool's spec.store."
    if any(each.startswith("/") for each in values):
        fix = f"A local repository needs the sidecar and spec.sidecar. Or start Triton with {flag}."
    return Finding(check, "fail", message, fix)


def _probe(container: Json) -> Finding:
    check, probe = "readiness probe", container.get("readinessProbe", {})
    command = " ".join(probe.get("exec", {}).get("command", []))
    path = probe.get("httpGet", {}).get("path", "")
    if f"/{path.lstrip('/')}" == _PROBE_PATH or _PROBE_PATH in command:
        return Finding(check, "pass", f"It asks for {READINESS_MODEL}.")
    if command and "/v2/" not in command:
        message = f"It runs a command, so see that this asks for {_PROBE_PATH}."
        return Finding(check, "unknown", message)
    cause = f"It does not ask for {READINESS_MODEL}" if probe else "There is none"
    message = f"{cause}, so a new pod gets traffic while it is still empty."
    fix = f"Set readinessProbe.httpGet to the path {_PROBE_PATH} on Triton's HTTP port."
    return Finding(check, "fail", message, fix)


def _pre_stop(container: Json, grace_seconds: int) -> Finding:
    check, hook = "preStop hook", container.get("lifecycle", {}).get("preStop")
    if not hook:
        message = "There is none, so a pod that stops refuses requests that still come to it."
        fix = 'Set lifecycle.preStop.exec.command to [sleep, "10"].'
        return Finding(check, "warning", message, fix)
    sleeps = re.search(r"\bsleep ([0-9]+)s?\b", " ".join(hook.get("exec", {}).get("command", [])))
    seconds = int(sleeps[1]) if sleeps else hook.get("sleep", {}).get("seconds")
    if seconds is None:
        message = "It is no plain sleep, so see that it waits until the traffic has left."
        return Finding(check, "unknown", message)
    if not 0 < seconds < grace_seconds:
        message = f"It sleeps for {seconds}s of a grace period of {grace_seconds}s."
        fix = "Sleep for about 10s, and leave Triton time within terminationGracePeriodSeconds."
        return Finding(check, "warning", message, fix)
    return Finding(check, "pass", f"It sleeps for {seconds}s.")


class _Restriction(NamedTuple):
    apis: set[str]
    header: str
    is_literal: bool


def _restricted_api(line: CommandLine, pool: PoolSpec, is_managed: bool) -> Finding:
    """`is_managed` says that this Triton accepts the operator's loads."""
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


def _local_repository(pod: Json, triton: Json) -> Finding:
    check, sidecar = "model repository", _sidecar_of(pod)
    filled = _last(CommandLine.of(sidecar), "--repository") if sidecar else None
    if sidecar is None or not filled or "$" in filled:
        message = "The sidecar's --repository is not known, so neither is where Triton must read."
        return Finding(check, "unknown", message)
    flag, folder = f"--model-repository={filled}", PurePosixPath(filled)
    if (values := CommandLine.of(triton).values("--model-repository", "--model-store")) is None:
        return hidden(check, flag)
    if folder not in map(PurePosixPath, values):
        reads = ", ".join(values) or "no repository"
        message, fix = f"Triton reads {reads}, and the sidecar fills {filled}.", f"Give it {flag}."
    elif (place := _place(sidecar, folder)) is None or place != _place(triton, folder):
        message = f"Triton and the sidecar do not see the same folder at {filled}."
        fix = "Mount one volume at this path in both containers."
    else:
        return Finding(check, "pass", f"Triton reads {filled}, which the sidecar fills.")
    return Finding(check, "fail", message, fix)


def _sidecar(pod: Json, pool: PoolSpec) -> Finding | None:
    check, sidecar, spec = "sidecar", _sidecar_of(pod), pool.sidecar
    if spec is None:
        message = "The pod has one, but the pool does not use it."
        return Finding(check, "fail", message, "Set spec.sidecar.") if sidecar else None
    if sidecar is None:
        message = "The pool has spec.sidecar, but no container runs `triton-lora sidecar`."
        fix = "Add the sidecar to the pod, or remove spec.sidecar."
        return Finding(check, "fail", message, fix)
    line = CommandLine.of(sidecar)
    store, port = _last(line, "--store") or "no store", _last(line, "--port") or _DEFAULT_PORT
    if "$" in store + port:
        message = "A variable gives its --store or --port, so compare them with the pool's."
        return Finding(check, "unknown", message)
    if store.rstrip("/") != pool.store.uri.rstrip("/"):
        message = f"It reads {store}, and the pool's store is {pool.store.uri}."
        return Finding(check, "fail", message, f"Give it --store={pool.store.uri}.")
    if port != str(spec.port):
        message = f"It listens on port {port}, and the operator calls {spec.port}."
        return Finding(check, "fail", message, f"Set spec.sidecar.port to {port}.")
    origins = (each.get("valueFrom", {}).get("fieldRef", {}) for each in sidecar.get("env", []))
    if not any(each.get("fieldPath") == "metadata.uid" for each in origins):
        message = "It is not told the pod's uid, for which each pull request is signed."
        return Finding(
            check, "fail", message, "Set its variable POD_UID from the field metadata.uid."
        )
    if (secret := _token_secret(pod, sidecar, line)) not in (None, spec.secret_ref.name):
        message = f"Its token is that of the Secret {secret}, and the pool names another."
        fix = f"Unless both hold one token, give it {spec.secret_ref.name}."
        return Finding(check, "warning", message, fix)
    endpoint, expected = _last(line, "--endpoint"), pool.store.endpoint
    if (endpoint or "").rstrip("/") != (expected or "").rstrip("/"):
        message = f"Its endpoint is {endpoint or 'the default'}, the pool's {expected or 'AWS'}."
        fix = "Unless both lead to one server, give it the pool's as --endpoint."
        return Finding(check, "warning", message, fix)
    return Finding(check, "pass", f"It reads {store}, on port {port}.")


def _self_filling(pod: Json, pool: PoolSpec) -> Finding | None:
    check, sidecar = "filling", _sidecar_of(pod)
    if not (sidecar and pool.sidecar):
        return None
    needs = {
        "--triton-keys": pool.restricted_api,
        "--tls-ca": pool.tls and pool.tls.ca_secret_ref,
        "--tls-client": pool.tls and pool.tls.client_secret_ref,
    }
    line = CommandLine.of(sidecar)
    if lacking := [flag for flag, is_needed in needs.items() if is_needed and not line.given(flag)]:
        message = (
            "The sidecar cannot call Triton, so a restarted pod stays empty without the operator."
        )
        return Finding(check, "warning", message, f"Give it {' and '.join(lacking)}.")
    if not line.given("--records"):
        message = "After an outage of the store, a new pod may load what was deleted during it."
        fix = f"Mount the optional ConfigMap {FALLBACK_CONFIG_MAP}, and name it in --records."
        return Finding(check, "warning", message, fix)
    return Finding(
        check, "pass", "The sidecar has what it needs to fill Triton without the operator."
    )


def _token_secret(pod: Json, sidecar: Json, line: CommandLine) -> str | None:
    """Returns the name of the token's Secret, if the pod's spec shows it."""
    if file := _last(line, "--token-file"):
        place = _place(sidecar, PurePosixPath(file))
        volumes = {each["name"]: each for each in pod["spec"].get("volumes", [])}
        name = volumes.get(place and place[0], {}).get("secret", {}).get("secretName")
    else:
        variables = {each["name"]: each for each in sidecar.get("env", [])}
        origin = variables.get("TRITON_LORA_SIDECAR_TOKEN", {}).get("valueFrom", {})
        name = origin.get("secretKeyRef", {}).get("name")
    return str(name) if name else None


def _sidecar_of(pod: Json) -> Json | None:
    containers = containers_of(pod)
    return next(filter(is_sidecar, containers), None)


def _place(container: Json, path: PurePosixPath) -> tuple[str, PurePosixPath] | None:
    """Returns the volume that holds a path, and the path within it."""
    mounts = [e for e in container.get("volumeMounts", []) if path.is_relative_to(e["mountPath"])]
    if not mounts:
        return None
    mount = max(mounts, key=lambda each: len(each["mountPath"]))
    return mount["name"], mount.get("subPath", "") / path.relative_to(mount["mountPath"])


def _last(line: CommandLine, flag: str) -> str | None:
    return next(reversed(line.given(flag)), None)
