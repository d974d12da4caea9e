"""Reads an adapter's base, pool, pods, Jobs and store. A user may lack the right to any of them."""

import asyncio
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.containers import gpus_of
from triton_lora.api.model import Json
from triton_lora.api.pool import PoolReplica, TritonPool
from triton_lora.api.resource import Resource
from triton_lora.decide.observation import PoolView, ReplicaView
from triton_lora.decide.replicas import is_replica, read_pod
from triton_lora.errors import Refusal
from triton_lora.identity.labels import owner_label
from triton_lora.kube.client import JOBS, NODES, PODS, Kind
from triton_lora.plugin.cluster import Cluster, if_allowed
from triton_lora.plugin.installation import Installation

if TYPE_CHECKING:
    from triton_lora.store.model_store import ModelStore
    from triton_lora.store.s3 import Connection


_STORE_SECONDS = 10
_RUNTIME_CLASSES = Kind("node.k8s.io/v1", "runtimeclasses")


async def base_and_pool(
    cluster: Cluster, adapter: LoraAdapter
) -> tuple[BaseModel | None, TritonPool | None]:
    cluster = replace(cluster, namespace=adapter.namespace)
    base = await if_allowed(cluster.find(BaseModel, adapter.spec.base_model))
    name = adapter.status.pool or (base.spec.pool if base else None)
    return base, await if_allowed(cluster.find(TritonPool, name)) if name else None


async def jobs_of(cluster: Cluster, owner: Resource) -> list[Json]:
    """Returns the owner's Jobs, oldest first."""
    jobs = await cluster.kube.list(JOBS, owner.namespace, owner_label(owner))
    live = (job for job in jobs if not job["metadata"].get("deletionTimestamp"))
    return sorted(live, key=lambda job: job["metadata"]["creationTimestamp"])


@dataclass(frozen=True)
class GpuSurvey:
    """What decides whether a pod gets a GPU. Each part is None where it may not be read."""

    nodes: list[Json] | None
    pods: list[Json] | None
    """Those of all namespaces that have not ended."""
    runtime_classes: list[str] | None


@dataclass(frozen=True)
class Fleet:
    """A pool's pods, as far as they can be read. The pool's status fills in for the rest."""

    pool: TritonPool
    pods: list[Json] | None
    node_labels: dict[str, dict[str, str]] | None
    operator_reads_nodes: bool = True
    gpus: GpuSurvey | None = None

    @property
    def asks_for_gpus(self) -> bool:
        return any(gpus_of(each) for pod in self.pods or () for each in pod["spec"]["containers"])

    def view(self) -> PoolView:
        if self.pods is None:
            reported = (each for each in self.pool.status.replicas if each.target)
            return PoolView(self.pool, [self._from_report(each) for each in reported])
        replicas = [read_pod(pod, self.pool.spec, self.labels_at(pod)) for pod in self.pods]
        return PoolView(self.pool, replicas)

    def labels_at(self, pod: Json) -> dict[str, str]:
        if self.node_labels is None:
            return self._reported_labels(pod["metadata"]["name"])
        return self.node_labels.get(pod["spec"].get("nodeName"), {})

    def _from_report(self, replica: PoolReplica) -> ReplicaView:
        assert replica.target
        container = {"name": "triton", "image": replica.target.image}
        pod = {
            "metadata": {"name": replica.pod, "uid": replica.pod},
            "spec": {"containers": [container], "nodeName": replica.pod},
        }
        view = read_pod(pod, self.pool.spec, self._reported_labels(replica.pod))
        return replace(view, pod_ready=replica.state == "Ready")

    def _reported_labels(self, pod: str) -> dict[str, str]:
        target = next((e.target for e in self.pool.status.replicas if e.pod == pod), None)
        return {self.pool.spec.targets.gpu_label: target.gpu} if target and target.gpu else {}


async def read_fleet(cluster: Cluster, pool: TritonPool, operator: Installation | None) -> Fleet:
    """Reads the pool's pods as the operator sees them."""
    reads_nodes = operator is None or operator.cluster_reads
    found = await if_allowed(cluster.kube.list(PODS, pool.namespace, pool.spec.selector.query()))
    if found is None:
        return Fleet(pool, None, None, reads_nodes)
    pods = sorted(filter(is_replica, found), key=lambda pod: pod["metadata"]["name"])
    if not reads_nodes:
        return Fleet(pool, pods, {}, reads_nodes)
    names = list({name for pod in pods if (name := pod["spec"].get("nodeName"))})
    nodes = await if_allowed(asyncio.gather(*(cluster.kube.get(NODES, None, e) for e in names)))
    if nodes is None:
        return Fleet(pool, pods, None)
    metadata = [node["metadata"] for node in nodes if node]
    return Fleet(pool, pods, {each["name"]: each.get("labels", {}) for each in metadata})


async def with_gpu_survey(cluster: Cluster, fleet: Fleet) -> Fleet:
    """Adds the survey only for a pool that asks for GPUs, because it lists every pod there is."""
    if not fleet.asks_for_gpus:
        return fleet
    live = "status.phase!=Succeeded,status.phase!=Failed"
    nodes, pods, classes = await asyncio.gather(
        if_allowed(cluster.kube.list(NODES, None)),
        if_allowed(cluster.kube.list(PODS, None, fields=live)),
        if_allowed(cluster.kube.list(_RUNTIME_CLASSES, None)),
    )
    names = None if classes is None else [each["metadata"]["name"] for each in classes]
    return replace(fleet, gpus=GpuSurvey(nodes, pods, names))


async def open_store(
    cluster: Cluster, pool: TritonPool, endpoint: str | None
) -> tuple["ModelStore", "Connection"]:
    """Opens the store with the pool's keys if the user may read them, else with the user's own."""
    from botocore.exceptions import BotoCoreError

    from triton_lora.store.credentials import connection_for
    from triton_lora.store.model_store import ModelStore
    from triton_lora.store.s3 import Connection

    spec = pool.spec.store.replace(endpoint=endpoint or pool.spec.store.endpoint)
    keyed = await if_allowed(connection_for(cluster.kube, pool.namespace, spec))
    connection = keyed or Connection(spec.endpoint, spec.region)
    try:
        return ModelStore(spec.uri, connection, _STORE_SECONDS), connection
    except (BotoCoreError, ValueError) as error:
        raise Refusal("StoreUnreachable", f"Cannot open {spec.uri}: {error}") from error
