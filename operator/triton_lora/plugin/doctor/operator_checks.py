"""Whether the operator runs, and may do all that it has to."""

import asyncio
from itertools import combinations

from triton_lora.api.model import GROUP
from triton_lora.api.pool import TritonPool
from triton_lora.backends.checks import Finding
from triton_lora.kube.client import Kind
from triton_lora.plugin.cluster import Cluster, if_allowed
from triton_lora.plugin.installation import OPERATOR_LABEL, Installation
from triton_lora.record.format import FALLBACK_CONFIG_MAP

_REVIEWS = Kind("authorization.k8s.io/v1", "subjectaccessreviews")
_START_IT = "Scale it up, or see why its pod does not start with `kubectl describe`."
# (group, resources, verbs), as in the chart's roles.
_RULES = (
    (GROUP, "tritonpools basemodels loraadapters", "get list watch"),
    (GROUP, "loraadapters", "patch"),
    (GROUP, "tritonpools/status basemodels/status loraadapters/status", "update"),
    ("batch", "jobs", "get list watch create patch delete"),
    ("", "pods", "get list watch"),
    ("", "nodes secrets", "get"),
    ("", "namespaces", "get"),
    ("", "configmaps", "get create patch"),
    ("", "services", "get list watch create patch"),
    ("discovery.k8s.io", "endpointslices", "get list watch create patch delete"),
    ("discovery.k8s.io", "endpointslices/restricted", "create"),
    ("", "events", "create"),
    ("coordination.k8s.io", "leases", "get create update"),
)
RIGHTS = [
    (group, resource, verb)
    for group, resources, verbs in _RULES
    for resource in resources.split()
    for verb in verbs.split()
]


def check_running(operators: list[Installation] | None) -> Finding:
    check = "running"
    if operators is None:
        message = "You may not list Deployments, so what the pools report may be old."
        return Finding(check, "unknown", message)
    if not operators:
        message = f"No Deployment has the label {OPERATOR_LABEL}."
        return Finding(check, "fail", message, "Install the chart.")
    running = [each for each in operators if each.available]
    if not running:
        message = (
            f"The Deployment {operators[0].name} has no available pod, so all status is stale."
        )
        return Finding(check, "fail", message, _START_IT)
    if idle := next((each for each in running if each.is_leaderless), None):
        message = f"No pod of {idle.name} renews its Lease, so all status is stale."
        return Finding(
            check, "fail", message, "Read its pods' logs, and check this machine's clock."
        )
    for one, other in combinations(running, 2):
        if one.overlaps(other):
            message = f"{one.name} and {other.name} would fight over the adapters that both serve."
            fix = "Uninstall one, or give each its own watchNamespaces."
            return Finding(check, "fail", message, fix)
    for each in running:
        if each.available > 1 and not each.lease:
            message = f"The pods of {each.name} take no Lease, and would fight over every adapter."
            fix = "Scale it to 1, and upgrade the chart."
            return Finding(check, "fail", message, fix)
    for each in running:
        if each.available == 1 < each.wanted:
            message = f"{each.name} has 1 of {each.wanted} pods available, so there is no standby."
            fix = "See why the others do not start with `kubectl describe`."
            return Finding(check, "warning", message, fix)
    message = f"The Deployment {' and '.join(each.name for each in running)} is available."
    return Finding(check, "pass", message)


def check_scope(operator: Installation, pool: TritonPool) -> list[Finding]:
    """Finds what an operator that is confined to some namespaces cannot do for the pool."""
    check = "scope"
    if not operator.serves(pool.namespace):
        message = f"The operator serves only {', '.join(operator.namespaces)}."
        fix = f"Add {pool.namespace} to the chart's watchNamespaces."
        return [Finding(check, "fail", message, fix)]
    if operator.namespaces and not operator.available:
        message = f"{operator.name}, which serves this namespace, has no available pod."
        return [Finding(check, "fail", message, _START_IT)]
    if not operator.cluster_reads and not (pool.spec.targets.gpu and pool.spec.memory_budgets):
        message = "The operator may not read nodes, so it knows no GPU's type or memory."
        fix = "If the pods have GPUs, set targets.gpu and memoryBudgets."
        return [Finding(check, "warning", message, fix)]
    return []


async def check_rights(
    cluster: Cluster, operator: Installation | None, namespaces: set[str]
) -> Finding:
    check = "RBAC"
    if operator is None:
        message = "Without its Deployment, its service account is not known."
        return Finding(check, "unknown", message)
    home = operator.home
    account = operator.deployment["spec"]["template"]["spec"].get("serviceAccountName") or "default"
    groups = ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{home}"]
    identity = {"user": f"system:serviceaccount:{home}:{account}", "groups": groups}

    async def is_allowed(group: str, path: str, verb: str, namespace: str = "") -> bool:
        resource, _, subresource = path.partition("/")
        attributes = {"group": group, "resource": resource, "subresource": subresource}
        names = {"namespaces": namespace or "kube-system", "leases": operator.lease}
        names["configmaps"] = FALLBACK_CONFIG_MAP
        attributes |= {"name": names.get(resource, ""), "verb": verb, "namespace": namespace}
        spec = {**identity, "resourceAttributes": attributes}
        review = {"apiVersion": _REVIEWS.api_version, "kind": "SubjectAccessReview", "spec": spec}
        return bool((await cluster.kube.create(_REVIEWS, None, review))["status"]["allowed"])

    async def denied_in(group: str, path: str, verb: str) -> list[str]:
        """Returns the namespaces that lack the right. An empty name is the whole cluster."""
        if path == "leases":
            places = [home] if operator.lease else []
        elif path in ("nodes", "namespaces") and operator.cluster_reads:
            places = [""]
        elif path == "nodes" or await is_allowed(group, path, verb):
            places = []
        elif operator.namespaces:
            places = operator.namespaces
        else:
            # The watches span the cluster. For all else, a Role beside each pool will do.
            places = sorted(namespaces) if namespaces and verb not in ("list", "watch") else [""]
        return [each for each in places if not await is_allowed(group, path, verb, each)]

    if await if_allowed(is_allowed(*RIGHTS[0])) is None:
        message = "You may not create SubjectAccessReviews: ask a cluster admin to run this."
        return Finding(check, "unknown", message)
    denials = await asyncio.gather(*(denied_in(*right) for right in RIGHTS))
    lacking: dict[str, list[str]] = {}
    for (_, path, verb), denied in zip(RIGHTS, denials, strict=True):
        if denied:
            lacking.setdefault(path, []).append(verb)
    if not lacking:
        return Finding(check, "pass", f"{home}/{account} has all the rights that it needs.")
    listed = "; ".join(f"{', '.join(verbs)} {path}" for path, verbs in lacking.items())
    if operator.namespaces and (places := sorted({e for each in denials for e in each if e})):
        listed += f" in {', '.join(places)}"
    message = f"{home}/{account} may not {listed}."
    fix = "Restore the chart's roles and their bindings with `helm upgrade`."
    return Finding(check, "fail", message, fix)
