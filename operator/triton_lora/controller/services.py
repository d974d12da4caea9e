"""Each adapter's Service, and the EndpointSlice that lists the replicas that serve it."""

import asyncio
from collections.abc import Sequence
from ipaddress import ip_address

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.conditions import Failure
from triton_lora.api.model import Json
from triton_lora.clients.kube import ApiError, Kind, Kube
from triton_lora.controller.labels import ADAPTER_LABEL
from triton_lora.controller.queue import Key
from triton_lora.decide.observation import PoolView, ReplicaView
from triton_lora.decide.routes import service_name
from triton_lora.decide.state import failure_of
from triton_lora.errors import Refusal

SERVICES = Kind("v1", "services")
SLICES = Kind("discovery.k8s.io/v1", "endpointslices")

_PORTS = {"http": 8000, "grpc": 8001}
# A quota or an admission policy, which waiting does not get past.
_REFUSALS = (400, 403, 422)


class Services:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._problems: dict[Key, Failure] = {}
        self._applied: dict[Key, object] = {}

    def problem(self, key: Key) -> Failure | None:
        return self._problems.get(key)

    def doubt(self, key: Key) -> None:
        """One of the two objects has changed, so the next pass reads them."""
        self._applied.pop(key, None)

    def forget(self, key: Key) -> None:
        self.doubt(key)
        self._problems.pop(key, None)

    async def apply(
        self, key: Key, adapter: LoraAdapter, pool: PoolView, routes: Sequence[ReplicaView]
    ) -> None:
        # A rollout makes dozens of passes, and few of them change a route.
        wish = (
            [_endpoint(adapter, each) for each in routes],
            [each.uid for each in pool.terminating],
            adapter.metadata.uid,
            pool.resource.spec,
        )
        if self._applied.get(key) == wish:
            return
        # Noted only if no doubt arises meanwhile.
        self._applied[key] = reading = object()
        try:
            service, slice = await asyncio.gather(
                self._own(SERVICES, adapter), self._own(SLICES, adapter)
            )
            await self._apply_service(adapter, service)
            await self._apply_slice(adapter, slice, pool, routes)
            self._problems.pop(key, None)
            if self._applied.get(key) is reading:
                self._applied[key] = wish
        except Refusal as refusal:
            self._problems[key] = failure_of(refusal)
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            message = f"The API server refuses the Service {service_name(adapter.name)}: {error}"
            self._problems[key] = Failure(reason="ServiceRefused", message=message)

    async def _apply_service(self, adapter: LoraAdapter, found: Json | None) -> None:
        ports = [
            {"name": name, "port": port, "protocol": "TCP", "targetPort": port}
            for name, port in _PORTS.items()
        ]
        metadata = _metadata(adapter, {})
        if found is None:
            body = {"metadata": metadata, "spec": {"ports": ports}}
            await self._kube.create(SERVICES, adapter.namespace, body)
        elif found["metadata"].get("ownerReferences") != metadata["ownerReferences"]:
            # Of a deleted adapter of this name. All else in it is the admin's to change.
            await self._patch(SERVICES, found, {"metadata": metadata})

    async def _apply_slice(
        self,
        adapter: LoraAdapter,
        found: Json | None,
        pool: PoolView,
        routes: Sequence[ReplicaView],
    ) -> None:
        name, spec = service_name(adapter.name), pool.resource.spec
        terminating = {each.uid for each in pool.terminating}
        # kube-proxy turns to these where none is ready, which bridges the load on another pod.
        endpoints = [_endpoint(adapter, each) for each in routes] + [
            each | {"conditions": {"ready": False, "serving": True, "terminating": True}}
            for each in (found or {}).get("endpoints") or ()
            if each.get("targetRef", {}).get("uid") in terminating
        ]
        type = _address_type(endpoints) or (found["addressType"] if found else "IPv4")
        if found and found["addressType"] != type:
            await self._kube.delete(SLICES, adapter.namespace, name, {})
            found = None
        labels = {
            "kubernetes.io/service-name": name,
            "endpointslice.kubernetes.io/managed-by": "triton-lora.dev",
        }
        metadata, ports = _metadata(adapter, labels), (spec.http_port, spec.grpc_port)
        body = {
            "addressType": type,
            "endpoints": endpoints or None,
            "ports": [
                {"name": label, "port": port, "protocol": "TCP"}
                for label, port in zip(_PORTS, ports, strict=True)
            ],
        }
        if found is None:
            await self._kube.create(SLICES, adapter.namespace, body | {"metadata": metadata})
        elif found["metadata"].get("ownerReferences") != metadata["ownerReferences"] or any(
            (found.get(field) or None) != value for field, value in body.items()
        ):
            await self._patch(SLICES, found, body | {"metadata": metadata})

    async def _own(self, kind: Kind, adapter: LoraAdapter) -> Json | None:
        name = service_name(adapter.name)
        found = await self._kube.get(kind, adapter.namespace, name)
        if found and found["metadata"].get("labels", {}).get(ADAPTER_LABEL) != adapter.name:
            raise Refusal(
                "ServiceTaken",
                f"The {found['kind']} {name} is not the operator's: delete it, or give the adapter "
                "another name.",
            )
        return found

    async def _patch(self, kind: Kind, found: Json, change: Json) -> None:
        metadata = found["metadata"]
        guarded = change["metadata"] | {"resourceVersion": metadata["resourceVersion"]}
        change = change | {"metadata": guarded}
        await self._kube.patch(kind, metadata["namespace"], metadata["name"], change)


def _metadata(adapter: LoraAdapter, labels: dict[str, str]) -> Json:
    return {
        "name": service_name(adapter.name),
        "labels": {ADAPTER_LABEL: adapter.name} | labels,
        "ownerReferences": [adapter.reference | {"controller": True}],
    }


def _endpoint(adapter: LoraAdapter, replica: ReplicaView) -> Json:
    assert replica.address
    pod = {"kind": "Pod", "namespace": adapter.namespace, "name": replica.pod, "uid": replica.uid}
    return {
        "addresses": [replica.address.rpartition(":")[0].strip("[]")],
        "conditions": {"ready": True, "serving": True, "terminating": False},
        "nodeName": replica.node,
        "targetRef": pod,
    }


def _address_type(endpoints: Sequence[Json]) -> str | None:
    if not endpoints:
        return None
    address = ip_address(endpoints[0]["addresses"][0])
    # The sandbox's pods listen on loopback, which a slice takes only as a name.
    return "FQDN" if address.is_loopback else f"IPv{address.version}"
