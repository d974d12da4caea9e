"""Stops the operator and takes its finalizers off, so that nothing waits for it afterwards."""

import asyncio
from contextlib import suppress

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.model import Json
from triton_lora.errors import Outage, Refusal
from triton_lora.identity.labels import FINALIZER
from triton_lora.kube.client import DEPLOYMENTS, PODS, ApiError, Conflict, Gone, Kind, NotServed
from triton_lora.plugin.cluster import Cluster
from triton_lora.plugin.installation import Installation

_ADAPTERS = Kind.of(LoraAdapter)
_STOP_SECONDS = 120
_CONFLICTS = 10


async def detach(cluster: Cluster, name: str, namespaces: list[str]) -> None:
    """`namespaces` are needed if the operator's Deployment, which lists them, is already gone."""
    kube, places = cluster.kube, list[str | None](namespaces)
    if deployment := await kube.get(DEPLOYMENTS, cluster.namespace, name):
        # Stop it first, or it would put each finalizer back.
        await _stop(cluster, name)
        print(f"The Deployment {cluster.namespace}/{name} is scaled to 0.")
        places = places or [*Installation(deployment).namespaces] or [None]
    elif not places:
        raise Refusal(
            "NotFound",
            f"There is no Deployment {name!r} in the namespace {cluster.namespace}: check the name "
            "and -n. If the operator is gone already, name the adapters' namespaces with --from.",
        )
    count = 0
    for place in places:
        try:
            adapters = await kube.list(_ADAPTERS, None if place == "*" else place)
        except (Gone, NotServed):
            break
        except ApiError as error:
            # A deleted namespace takes our Role along, and must not hold up an uninstall.
            if error.status != 403 or place in (None, "*"):
                raise
            print(f"The namespace {place} is left as it is: {error}")
            continue
        for adapter in adapters:
            count += await _release(cluster, adapter)
    print(f"LoraAdapters that no longer wait for the operator: {count}. Their models stay loaded.")


async def _stop(cluster: Cluster, name: str) -> None:
    kube, namespace = cluster.kube, cluster.namespace
    path, merge = DEPLOYMENTS.path(namespace, name, "scale"), "application/merge-patch+json"
    scale = await kube.call("PATCH", path, {"spec": {"replicas": 0}}, content_type=merge)
    running = "status.phase!=Failed,status.phase!=Succeeded"
    for _ in range(_STOP_SECONDS * 2):
        if not await kube.list(PODS, namespace, scale["status"]["selector"], running):
            return
        await asyncio.sleep(0.5)
    raise Outage(
        "OperatorStillRunning",
        f"The pods of {namespace}/{name} have not ended within {_STOP_SECONDS} s: see why with "
        "`kubectl describe`, and run this again.",
    )


async def _release(cluster: Cluster, adapter: Json | None) -> bool:
    for _ in range(_CONFLICTS):
        metadata = adapter["metadata"] if adapter else {}
        if FINALIZER not in metadata.get("finalizers", []):
            return False
        place = (metadata["namespace"], metadata["name"])
        change = {
            "resourceVersion": metadata["resourceVersion"],
            "finalizers": [each for each in metadata["finalizers"] if each != FINALIZER],
        }
        with suppress(Conflict, Gone):
            await cluster.kube.patch(_ADAPTERS, *place, {"metadata": change})
            return True
        adapter = await cluster.kube.get(_ADAPTERS, *place)
    raise Outage("AdapterChanging", f"The LoraAdapter {'/'.join(place)} keeps changing: try again.")
