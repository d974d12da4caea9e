"""How an operator is set up, as its Deployment shows it."""

import json
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import get_args

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.model import Json
from triton_lora.api.recipe import Backend
from triton_lora.backends.registry import Defaults
from triton_lora.kube.client import DEPLOYMENTS, LEASES
from triton_lora.plugin.cluster import Cluster, if_allowed

OPERATOR_LABEL = "app.kubernetes.io/name=triton-lora-operator"

# Allows for a change of leader, and for a user's clock that is somewhat ahead.
_LEADERLESS_AFTER = timedelta(seconds=90)


@dataclass(frozen=True)
class Installation:
    deployment: Json
    is_leaderless: bool = False
    """Its Lease has long gone without a renewal. A pod counts as available without leading."""

    @property
    def home(self) -> str:
        return str(self.deployment["metadata"]["namespace"])

    @property
    def name(self) -> str:
        return f"{self.home}/{self.deployment['metadata']['name']}"

    @property
    def available(self) -> int:
        return int(self.deployment.get("status", {}).get("availableReplicas", 0))

    @property
    def wanted(self) -> int:
        return int(self.deployment.get("spec", {}).get("replicas", 1))

    @property
    def namespaces(self) -> list[str]:
        """Empty if it serves all of them."""
        return list(json.loads(self._setting("NAMESPACES") or "[]"))

    @property
    def cluster_reads(self) -> bool:
        return self._setting("CLUSTER_READS") != "false"

    @property
    def defaults(self) -> Defaults:
        named = self._setting("DEFAULT_BACKEND")
        backend: Backend = next(
            (each for each in get_args(Backend) if each == named), Defaults.backend
        )
        switches = map(self._setting, ("TENSORRT_RTX", "LLM_STAND_IN"))
        return Defaults(backend, *(each.lower() in ("1", "true") for each in switches))

    @property
    def lease(self) -> str:
        return self._setting("LEASE_NAME")

    def serves(self, namespace: str) -> bool:
        return not self.namespaces or namespace in self.namespaces

    def overlaps(self, other: "Installation") -> bool:
        return not self.namespaces or any(map(other.serves, self.namespaces))

    def _setting(self, name: str) -> str:
        pod = self.deployment.get("spec", {}).get("template", {}).get("spec", {})
        variables = (each for one in pod.get("containers", []) for each in one.get("env", []))
        values = {each["name"]: each.get("value", "") for each in variables}
        return str(values.get(f"TRITON_LORA_{name}", ""))


def operator_for(operators: list[Installation] | None, namespace: str) -> Installation | None:
    """Returns the operator that serves the namespace, or else any."""
    return max(operators or (), key=lambda e: (e.serves(namespace), e.available > 0), default=None)


def why_stale(operators: list[Installation] | None, namespace: str) -> str | None:
    """Returns why nothing keeps the namespace's status current, as far as the user can see."""
    if operators is None:
        return None
    operator = operator_for(operators, namespace)
    if operator is None or not operator.serves(namespace):
        return f"No operator serves the namespace {namespace}."
    if not operator.available:
        return f"The operator {operator.name} has no available pod."
    return f"No pod of {operator.name} renews its Lease." if operator.is_leaderless else None


async def find_operators(cluster: Cluster) -> list[Installation] | None:
    """Lists the operators that the user may see. Returns None if there may be one out of sight."""
    found = await if_allowed(cluster.kube.list(DEPLOYMENTS, None, OPERATOR_LABEL))
    if found is None:
        nearby = cluster.kube.list(DEPLOYMENTS, cluster.namespace, OPERATOR_LABEL)
        found = await if_allowed(nearby) or None
    return None if found is None else [await _with_lease(cluster, Installation(e)) for e in found]


async def _with_lease(cluster: Cluster, operator: Installation) -> Installation:
    if not (operator.lease and operator.available):
        return operator
    lease = await if_allowed(cluster.kube.get(LEASES, operator.home, operator.lease))
    return replace(operator, is_leaderless=is_abandoned(lease or {}, datetime.now(UTC)))


def is_abandoned(lease: Json, now: datetime) -> bool:
    spec = lease.get("spec", {})
    lasts = timedelta(seconds=spec.get("leaseDurationSeconds", 0)) + _LEADERLESS_AFTER
    return "renewTime" in spec and datetime.fromisoformat(spec["renewTime"]) + lasts < now


def default_backend_shown_by(adapter: LoraAdapter, base: BaseModel) -> Backend | None:
    """Infers the default backend from status, for a user who may not read the Deployment."""
    newest = adapter.status.candidate or adapter.status.current
    is_left_open = base.name == adapter.spec.base_model and base.spec.engine.backend is None
    if is_left_open and newest and newest.id == adapter.status.target:
        return newest.recipe.engine.backend
    return None
