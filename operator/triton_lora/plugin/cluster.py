"""The user's connection to a cluster, with its failures put in the user's terms."""

from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from triton_lora.api.model import GROUP, Json
from triton_lora.api.resource import Resource
from triton_lora.errors import Outage, Refusal, TritonLoraError
from triton_lora.kube.client import ApiError, Kind, Kube, NotServed
from triton_lora.kube.kubeconfig import log_in
from triton_lora.plugin.gitops import FIELD_MANAGER

R = TypeVar("R", bound=Resource)
T = TypeVar("T")


@dataclass(frozen=True)
class Cluster:
    kube: Kube
    server: str
    namespace: str
    """From -n, or else the context's."""

    async def get(self, kind: type[R], name: str) -> R:
        return parsed(kind, await self.get_json(kind, name))

    async def get_json(self, kind: type[Resource], name: str) -> Json:
        if found := await self.kube.get(Kind.of(kind), self.namespace, name):
            return found
        try:
            others = await self.kube.list(Kind.of(kind), self.namespace)
        except ApiError:
            others = []
        close = get_close_matches(name, [each["metadata"]["name"] for each in others], n=1)
        fix = f"did you mean {close[0]}?" if close else "check the name, -n and --context."
        raise Refusal(
            "NotFound", f"There is no {kind.kind} {name!r} in the namespace {self.namespace}: {fix}"
        )

    async def find(self, kind: type[R], name: str) -> R | None:
        found = await self.kube.get(Kind.of(kind), self.namespace, name)
        return parsed(kind, found) if found else None

    async def patch(self, resource: R, change: Json) -> R:
        """Patches the object. Raises Conflict if it has changed since it was read."""
        version = {"resourceVersion": resource.metadata.resource_version}
        found = await self.kube.call(
            "PATCH",
            Kind.of(type(resource)).path(resource.namespace, resource.name),
            change | {"metadata": change.get("metadata", {}) | version},
            {"fieldManager": FIELD_MANAGER},
            "application/merge-patch+json",
        )
        return parsed(type(resource), found)

    async def list(self, kind: type[R], all_namespaces: bool = False) -> list[R]:
        found = await self.kube.list(Kind.of(kind), None if all_namespaces else self.namespace)
        return [parsed(kind, each) for each in found]


@asynccontextmanager
async def connected(
    kubeconfig: Path | None, context: str | None, namespace: str | None
) -> AsyncIterator[Cluster]:
    login = await log_in(kubeconfig, context)
    try:
        yield Cluster(login.kube, login.server, namespace or login.namespace)
    except ApiError as error:
        raise explained(error, login.server) from error
    finally:
        await login.kube.close()


def parsed(kind: type[R], found: Json) -> R:
    try:
        return kind.model_validate(found)
    except ValidationError as error:
        first = error.errors()[0]
        raise Refusal(
            "UnreadableResource",
            f"The {kind.kind} {found['metadata']['name']} cannot be read "
            f"({'.'.join(map(str, first['loc']))}: {first['msg']}): "
            "install the plugin of the operator's release.",
        ) from error


def name_in(argument: str, kind: type[Resource]) -> str:
    """Returns the name in `support`, `lora/support`, or what `kubectl get -o name` prints."""
    prefix, slash, name = argument.rpartition("/")
    spellings = (kind.kind.lower(), kind.plural, *kind.short_names)
    if not name or (slash and prefix.lower().removesuffix(f".{GROUP}") not in spellings):
        raise Refusal(
            "InvalidName",
            f"{argument!r} names no {kind.kind}: write NAME or {spellings[0]}/NAME, "
            "and give the namespace with -n.",
        )
    return name


def explained(error: ApiError, server: str) -> TritonLoraError:
    if isinstance(error, NotServed):
        return Refusal(
            "CrdsMissing",
            f"The cluster at {server} does not have the CRDs of {GROUP}: "
            "install the operator's chart, or check --context.",
        )
    if error.status == 0:
        cause = str(error.__cause__ or "") or "it did not answer in time"
        return Outage(
            "ClusterUnreachable",
            f"Cannot reach the API server at {server} ({cause}): check the network, and --context.",
        )
    if error.status == 401:
        return Refusal(
            "Unauthorized",
            f"The API server at {server} does not accept your credentials: log in again.",
        )
    if error.status == 403:
        return Refusal(
            "Forbidden", f"{error.message}. Check -n, or ask a cluster admin for that right."
        )
    return error


async def if_allowed(reading: Awaitable[T]) -> T | None:
    try:
        return await reading
    except ApiError as error:
        if error.status != 403:
            raise
        return None
