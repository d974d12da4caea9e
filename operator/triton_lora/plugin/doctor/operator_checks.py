"""Whether the operator runs, and may do all that it has to."""

import asyncio

from triton_lora.api.model import GROUP, Json
from triton_lora.clients.kube import Kind
from triton_lora.plugin.cluster import Cluster
from triton_lora.plugin.doctor.findings import Finding
from triton_lora.plugin.surroundings import OPERATOR_LABEL, if_allowed

_REVIEWS = Kind("authorization.k8s.io/v1", "subjectaccessreviews")
# (group, resources, verbs), as in the chart's ClusterRole.
_RULES = (
    (GROUP, "tritonpools basemodels loraadapters", "get list watch"),
    (GROUP, "loraadapters", "patch"),
    (GROUP, "tritonpools/status basemodels/status loraadapters/status", "update"),
    ("batch", "jobs", "get list watch create patch delete"),
    ("", "pods", "get list watch"),
    ("", "nodes secrets", "get"),
    ("", "namespaces", "get"),
    ("", "services", "get list watch create patch"),
    ("discovery.k8s.io", "endpointslices", "get list watch create patch delete"),
    ("", "events", "create"),
)
RIGHTS = [
    (group, resource, verb)
    for group, resources, verbs in _RULES
    for resource in resources.split()
    for verb in verbs.split()
]


def check_running(deployments: list[Json] | None) -> Finding:
    check = "running"
    if deployments is None:
        message = "You may not list Deployments, so what the pools report may be old."
        return Finding(check=check, result="unknown", message=message)
    if not deployments:
        message = f"No Deployment has the label {OPERATOR_LABEL}."
        return Finding(check=check, result="fail", message=message, fix="Install the chart.")
    running = [each for each in deployments if each.get("status", {}).get("availableReplicas")]
    if not running:
        return Finding(
            check=check,
            result="fail",
            message=f"The Deployment {_name(deployments[0])} has no available pod.",
            fix="Scale it to 1, or see why its pod does not start with `kubectl describe`.",
        )
    if len(running) > 1:
        message = f"{' and '.join(map(_name, running))} would fight over every adapter."
        return Finding(check=check, result="fail", message=message, fix="Uninstall all but one.")
    message = f"The Deployment {_name(running[0])} is available."
    return Finding(check=check, result="pass", message=message)


async def check_rights(cluster: Cluster, deployment: Json | None, namespaces: set[str]) -> Finding:
    check = "RBAC"
    if deployment is None:
        message = "Without its Deployment, its service account is not known."
        return Finding(check=check, result="unknown", message=message)
    home = deployment["metadata"]["namespace"]
    account = deployment["spec"]["template"]["spec"].get("serviceAccountName") or "default"
    identity = {
        "user": f"system:serviceaccount:{home}:{account}",
        "groups": [
            "system:authenticated",
            "system:serviceaccounts",
            f"system:serviceaccounts:{home}",
        ],
    }

    async def is_allowed(group: str, path: str, verb: str, namespace: str = "") -> bool:
        resource, _, subresource = path.partition("/")
        attributes = {"group": group, "resource": resource, "subresource": subresource}
        attributes["name"] = "kube-system" if resource == "namespaces" else ""
        spec = identity | {
            "resourceAttributes": attributes | {"verb": verb, "namespace": namespace}
        }
        review = {"apiVersion": _REVIEWS.api_version, "kind": "SubjectAccessReview", "spec": spec}
        return bool((await cluster.kube.create(_REVIEWS, None, review))["status"]["allowed"])

    async def has(group: str, path: str, verb: str) -> bool:
        if await is_allowed(group, path, verb):
            return True
        # The watches span the cluster. For all else, a Role beside each pool will do.
        if verb in ("list", "watch") or path in ("nodes", "namespaces") or not namespaces:
            return False
        return all([await is_allowed(group, path, verb, each) for each in namespaces])

    if await if_allowed(is_allowed(*RIGHTS[0])) is None:
        message = "You may not create SubjectAccessReviews: ask a cluster admin to run this."
        return Finding(check=check, result="unknown", message=message)
    granted = await asyncio.gather(*(has(*right) for right in RIGHTS))
    lacking: dict[str, list[str]] = {}
    for (_, path, verb), is_granted in zip(RIGHTS, granted, strict=True):
        if not is_granted:
            lacking.setdefault(path, []).append(verb)
    if not lacking:
        message = f"{home}/{account} has all {len(RIGHTS)} rights that it needs."
        return Finding(check=check, result="pass", message=message)
    listed = "; ".join(f"{', '.join(verbs)} {path}" for path, verbs in lacking.items())
    return Finding(
        check=check,
        result="fail",
        message=f"{home}/{account} may not {listed}.",
        fix="Restore the chart's ClusterRole and its binding with `helm upgrade`.",
    )


def _name(deployment: Json) -> str:
    return f"{deployment['metadata']['namespace']}/{deployment['metadata']['name']}"
