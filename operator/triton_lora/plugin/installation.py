"""How an operator is set up, as its Deployment shows it."""

import json
from dataclasses import dataclass
from typing import get_args

from triton_lora.api.model import Json
from triton_lora.api.recipe import Backend
from triton_lora.backends.registry import Defaults


@dataclass(frozen=True)
class Installation:
    deployment: Json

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


def deployment_for(deployments: list[Json] | None, namespace: str) -> Json | None:
    """Returns the Deployment that serves the namespace, or else any."""

    def fitness(deployment: Json) -> tuple[bool, bool]:
        installation = Installation(deployment)
        return installation.serves(namespace), installation.available > 0

    return max(deployments or (), key=fitness, default=None)
