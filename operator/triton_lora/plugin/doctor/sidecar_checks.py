"""Whether a pod's sidecar fits its pool, and shares its repository with Triton."""

from pathlib import PurePosixPath

from triton_lora.api.containers import is_sidecar
from triton_lora.api.model import Json
from triton_lora.api.pool import PoolSpec, SidecarSpec
from triton_lora.backends.checks import CommandLine, Finding, hidden

_CHECK = "sidecar"
_DEFAULT_PORT = str(SidecarSpec.model_fields["port"].default)


def check_sidecar(pod: Json, pool: PoolSpec) -> list[Finding]:
    sidecar = _sidecar_of(pod)
    if sidecar and pool.sidecar:
        return [_fit(pod, sidecar, pool, pool.sidecar)]
    if sidecar:
        return [
            Finding(
                _CHECK,
                "fail",
                "The pod has one, but the pool does not use it.",
                "Set spec.sidecar.",
            )
        ]
    if pool.sidecar:
        message = "The pool has spec.sidecar, but no container runs `triton-lora sidecar`."
        return [
            Finding(_CHECK, "fail", message, "Add the sidecar to the pod, or remove spec.sidecar.")
        ]
    return []


def check_local_repository(pod: Json, triton: Json) -> Finding:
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


def _fit(pod: Json, sidecar: Json, pool: PoolSpec, spec: SidecarSpec) -> Finding:
    line = CommandLine.of(sidecar)
    store, port = _last(line, "--store") or "no store", _last(line, "--port") or _DEFAULT_PORT
    if "$" in store + port:
        message = "A variable gives its --store or --port, so compare them with the pool's."
        return Finding(_CHECK, "unknown", message)
    if store.rstrip("/") != pool.store.uri.rstrip("/"):
        message = f"It reads {store}, and the pool's store is {pool.store.uri}."
        return Finding(_CHECK, "fail", message, f"Give it --store={pool.store.uri}.")
    if port != str(spec.port):
        message = f"It listens on port {port}, and the operator calls {spec.port}."
        return Finding(_CHECK, "fail", message, f"Set spec.sidecar.port to {port}.")
    origins = (each.get("valueFrom", {}).get("fieldRef", {}) for each in sidecar.get("env", []))
    if not any(each.get("fieldPath") == "metadata.uid" for each in origins):
        message = "It is not told the pod's uid, for which each pull request is signed."
        return Finding(
            _CHECK, "fail", message, "Set its variable POD_UID from the field metadata.uid."
        )
    if (secret := _token_secret(pod, sidecar, line)) not in (None, spec.secret_ref.name):
        message = f"Its token is that of the Secret {secret}, and the pool names another."
        fix = f"Unless both hold one token, give it {spec.secret_ref.name}."
        return Finding(_CHECK, "warning", message, fix)
    endpoint, expected = _last(line, "--endpoint"), pool.store.endpoint
    if (endpoint or "").rstrip("/") != (expected or "").rstrip("/"):
        message = f"Its endpoint is {endpoint or 'the default'}, the pool's {expected or 'AWS'}."
        fix = "Unless both lead to one server, give it the pool's as --endpoint."
        return Finding(_CHECK, "warning", message, fix)
    return Finding(_CHECK, "pass", f"It reads {store}, on port {port}.")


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
    containers = (*pod["spec"].get("initContainers", []), *pod["spec"]["containers"])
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
