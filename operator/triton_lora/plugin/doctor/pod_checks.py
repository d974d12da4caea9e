"""What a Triton pod's own spec shows: its flags, its probe and its hook."""

import re
from urllib.parse import urlsplit

from triton_lora.api.containers import triton_container
from triton_lora.api.model import Json
from triton_lora.api.pool import PoolSpec, StoreSpec
from triton_lora.backends.checks import CommandLine, Finding, hidden
from triton_lora.identity.names import READINESS_MODEL
from triton_lora.plugin.doctor.access_checks import check_access
from triton_lora.plugin.doctor.sidecar_checks import check_local_repository, check_sidecar

_PROBE_PATH = f"/v2/models/{READINESS_MODEL}/ready"
_REPOSITORY = re.compile(r"s3://((?:https?://)?(?P<server>[0-9A-Za-z.-]+:[0-9]+)/)?(?P<path>.*)")


def check_pod(pod: Json, pool: PoolSpec, reported: str | None) -> list[Finding]:
    """`reported` is the pod's state in the pool's status."""
    container = triton_container(pod, pool.grpc_port)
    line = CommandLine.of(container)
    return [
        _control_mode(line, reported),
        _strict_readiness(line),
        check_local_repository(pod, container) if pool.sidecar else _repository(line, pool.store),
        *check_sidecar(pod, pool),
        *check_access(line, pool, reported == "Ready"),
        _probe(container),
        _pre_stop(container, pod["spec"].get("terminationGracePeriodSeconds", 30)),
    ]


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
    return Finding(
        check,
        "fail",
        f"{cause}, so a new pod gets traffic while it is still empty.",
        f"Set readinessProbe.httpGet to the path {_PROBE_PATH} on Triton's HTTP port.",
    )


def _pre_stop(container: Json, grace_seconds: int) -> Finding:
    check, hook = "preStop hook", container.get("lifecycle", {}).get("preStop")
    if not hook:
        return Finding(
            check,
            "warning",
            "There is none, so a pod that stops refuses requests that still come to it.",
            'Set lifecycle.preStop.exec.command to [sleep, "10"].',
        )
    sleeps = re.search(r"\bsleep ([0-9]+)s?\b", " ".join(hook.get("exec", {}).get("command", [])))
    seconds = int(sleeps[1]) if sleeps else hook.get("sleep", {}).get("seconds")
    if seconds is None:
        message = "It is no plain sleep, so see that it waits until the traffic has left."
        return Finding(check, "unknown", message)
    if not 0 < seconds < grace_seconds:
        return Finding(
            check,
            "warning",
            f"It sleeps for {seconds}s of a grace period of {grace_seconds}s.",
            "Sleep for about 10s, and leave Triton time within terminationGracePeriodSeconds.",
        )
    return Finding(check, "pass", f"It sleeps for {seconds}s.")
