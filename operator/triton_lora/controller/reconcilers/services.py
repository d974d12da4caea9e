"""Each adapter's Service, and the EndpointSlice that lists the replicas that serve it."""

from collections.abc import Awaitable, Sequence
from ipaddress import ip_address

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.conditions import Failure
from triton_lora.api.model import Json
from triton_lora.controller.runtime.cache import Cache
from triton_lora.controller.runtime.queue import Key, key_of
from triton_lora.decide.observation import PoolView, ReplicaView
from triton_lora.decide.pool import wrong_http_port
from triton_lora.decide.rollout.routes import service_name
from triton_lora.decide.state import failure_of
from triton_lora.errors import Refusal
from triton_lora.identity.labels import ADAPTER_LABEL
from triton_lora.kube.client import SLICES, ApiError, Kind, Kube

SERVICES = Kind("v1", "services")

_PORTS = {"http": 8000, "grpc": 8001}


class Services:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._problems: dict[Key, Failure] = {}
        # A rollout takes dozens of reconciles, and few of them change a route.
        self.cache = Cache()

    def problem(self, key: Key) -> Failure | None:
        return self._problems.get(key)

    def forget(self, key: Key) -> None:
        for kind in (SERVICES, SLICES):
            self.cache.invalidate((key, kind))
        self._problems.pop(key, None)

    async def apply(
        self, key: Key, adapter: LoraAdapter, pool: PoolView, routes: Sequence[ReplicaView]
    ) -> None:
        try:
            service, slice = await self._own(SERVICES, adapter), await self._own(SLICES, adapter)
            await self._apply_service(adapter, service)
            await self._apply_slice(adapter, slice, pool, routes)
            self._problems.pop(key, None)
        except Refusal as refusal:
            self._problems[key] = failure_of(refusal)
        except ApiError as error:
            # A full range of addresses, and a webhook that is down, are answered with 500.
            if not (error.is_rejection or error.status == 500):
                raise
            # Keep the first message, since a webhook may put the time into each.
            if key not in self._problems or self._problems[key].reason != "ServiceRefused":
                name = service_name(adapter.name)
                message = f"The API server refuses the Service {name}: {error}"
                self._problems[key] = Failure(reason="ServiceRefused", message=message)

    async def _apply_service(self, adapter: LoraAdapter, found: Json | None) -> None:
        ports = [
            {"name": name, "port": port, "protocol": "TCP", "targetPort": port}
            for name, port in _PORTS.items()
        ]
        metadata = _metadata(adapter, {})
        if found is None:
            body = {"metadata": metadata, "spec": {"ports": ports}}
            await self._create(SERVICES, adapter, body)
        elif found["metadata"].get("ownerReferences") != metadata["ownerReferences"]:
            # Adopt it from a deleted adapter of this name. Admins may change its other fields.
            await self._patch(SERVICES, adapter, found, {"metadata": metadata})

    async def _apply_slice(
        self,
        adapter: LoraAdapter,
        found: Json | None,
        pool: PoolView,
        routes: Sequence[ReplicaView],
    ) -> None:
        name, spec = service_name(adapter.name), pool.resource.spec
        terminating = {each.uid for each in pool.terminating}
        # kube-proxy uses terminating endpoints when none is ready, which bridges a load elsewhere.
        endpoints = [_endpoint(adapter, each) for each in routes] + [
            each | {"conditions": {"ready": False, "serving": True, "terminating": True}}
            for each in (found or {}).get("endpoints") or ()
            if each.get("targetRef", {}).get("uid") in terminating
        ]
        type = _address_type(adapter, endpoints, found, pool)
        if found and found["addressType"] != type:
            self.cache.invalidate((key_of(adapter), SLICES))
            await self._kube.delete(SLICES, adapter.namespace, name, {})
            found = None
        labels = {
            "kubernetes.io/service-name": name,
            "endpointslice.kubernetes.io/managed-by": "triton-lora.dev",
        }
        metadata = _metadata(adapter, labels)
        ports = (wrong_http_port(pool) or spec.http_port, spec.grpc_port)
        body = {
            "addressType": type,
            "endpoints": endpoints or None,
            "ports": [
                {"name": label, "port": port, "protocol": "TCP"}
                for label, port in zip(_PORTS, ports, strict=True)
            ],
        }
        if found is None:
            await self._create(SLICES, adapter, body | {"metadata": metadata})
        elif found["metadata"].get("ownerReferences") != metadata["ownerReferences"] or any(
            (found.get(name) or None) != value for name, value in body.items()
        ):
            await self._patch(SLICES, adapter, found, body | {"metadata": metadata})

    async def _own(self, kind: Kind, adapter: LoraAdapter) -> Json | None:
        if copy := self.cache.current((key_of(adapter), kind)):
            return copy
        name = service_name(adapter.name)
        found = await self._cached(kind, adapter, self._kube.get(kind, adapter.namespace, name))
        if found and found["metadata"].get("labels", {}).get(ADAPTER_LABEL) != adapter.name:
            # The watch covers only Services with our label.
            self.cache.invalidate((key_of(adapter), kind))
            raise Refusal(
                "ServiceTaken",
                f"The {found['kind']} {name} is not the operator's: delete it, or give the adapter "
                "another name.",
            )
        return found

    async def _create(self, kind: Kind, adapter: LoraAdapter, body: Json) -> None:
        await self._cached(kind, adapter, self._kube.create(kind, adapter.namespace, body))

    async def _patch(self, kind: Kind, adapter: LoraAdapter, found: Json, change: Json) -> None:
        metadata = found["metadata"]
        guarded = change["metadata"] | {"resourceVersion": metadata["resourceVersion"]}
        change = change | {"metadata": guarded}
        patch = self._kube.patch(kind, metadata["namespace"], metadata["name"], change)
        await self._cached(kind, adapter, patch)

    async def _cached(
        self, kind: Kind, adapter: LoraAdapter, call: Awaitable[Json | None]
    ) -> Json | None:
        return await self.cache.record((key_of(adapter), kind), call)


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


def _address_type(
    adapter: LoraAdapter, endpoints: Sequence[Json], found: Json | None, pool: PoolView
) -> str:
    if found and not endpoints:
        return str(found["addressType"])
    # The type cannot be changed, so an empty slice gets that of the endpoints to come.
    endpoints = endpoints or [_endpoint(adapter, each) for each in pool.replicas if each.address]
    if not endpoints:
        return "IPv4"
    address = ip_address(endpoints[0]["addresses"][0])
    # The sandbox's pods listen on loopback, which a slice takes only as a name.
    return "FQDN" if address.is_loopback else f"IPv{address.version}"
