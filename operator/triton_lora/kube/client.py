"""A Kubernetes client on plain dicts, since the library's typed models take 140 MB to import."""

import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote

import aiohttp
from kubernetes.aio import client, config
from kubernetes.aio.client.rest import RESTClientObject

from triton_lora.api.model import API_VERSION, Json
from triton_lora.api.resource import Resource
from triton_lora.errors import Outage

_TIMEOUT_SECONDS = 30.0
_WATCH_SECONDS = 600
_PAGE = 100
# How long the server gets to end a watch, before its connection counts as dead.
_HANG_UP_SECONDS = 15
_JSON = "application/json"


class ApiError(Outage):
    def __init__(self, status: int, message: str) -> None:
        super().__init__("ApiError", message)
        self.status = status

    @property
    def is_rejection(self) -> bool:
        """Whether a quota, a policy or the schema refused the request, so a retry is no use."""
        return self.status in (400, 403, 413, 422)


class Conflict(ApiError):
    """The object exists already, or has changed since it was read."""


class Gone(ApiError):
    pass


class NotServed(ApiError):
    """The server knows no such kind, as when a CRD is not installed."""


@dataclass(frozen=True)
class Kind:
    api_version: str
    plural: str

    @classmethod
    def of(cls, resource: type[Resource]) -> Self:
        return cls(API_VERSION, resource.plural)

    def path(self, namespace: str | None, *rest: str) -> str:
        root = "apis" if "/" in self.api_version else "api"
        scope = ("namespaces", namespace) if namespace else ()
        segments = (quote(each, safe="") for each in (*scope, self.plural, *rest))
        return f"/{root}/{self.api_version}/{'/'.join(segments)}"


@dataclass(frozen=True)
class Selection:
    """The objects that the server lists or watches for us."""

    kind: Kind
    namespace: str | None
    labels: str = ""
    fields: str = ""

    @property
    def path(self) -> str:
        return self.kind.path(self.namespace)

    @property
    def query(self) -> dict[str, str]:
        return {"labelSelector": self.labels, "fieldSelector": self.fields}

    def __str__(self) -> str:
        selectors = ",".join(filter(None, (self.labels, self.fields)))
        return f"{self.path} ({selectors})" if selectors else self.path


CONFIG_MAPS = Kind("v1", "configmaps")
DEPLOYMENTS = Kind("apps/v1", "deployments")
EVENTS = Kind("v1", "events")
JOBS = Kind("batch/v1", "jobs")
LEASES = Kind("coordination.k8s.io/v1", "leases")
NAMESPACES = Kind("v1", "namespaces")
NODES = Kind("v1", "nodes")
PODS = Kind("v1", "pods")
SECRETS = Kind("v1", "secrets")
SLICES = Kind("discovery.k8s.io/v1", "endpointslices")


class Kube:
    def __init__(self, api: client.ApiClient) -> None:
        self._api = api
        self._watch_connections: RESTClientObject | None = None

    @classmethod
    async def connect(cls, kubeconfig: str | None = None) -> Self:
        configuration = client.Configuration()
        if kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(client_configuration=configuration)
        else:
            await config.load_kube_config(kubeconfig, client_configuration=configuration)
        # A proxy set for downloads must not get between us and the API server.
        configuration.proxy = None
        configuration.client_session_kwargs = {"trust_env": False}
        return cls(client.ApiClient(configuration))

    async def close(self) -> None:
        await self._api.close()
        if self._watch_connections:
            await self._watch_connections.close()

    def identifying_namespace(self, own: str) -> str:
        """Returns the namespace whose uid identifies this cluster, for an object in `own`."""
        return "kube-system"

    async def get(self, kind: Kind, namespace: str | None, name: str) -> Json | None:
        try:
            return await self.call("GET", kind.path(namespace, name))
        except Gone:
            return None

    async def list(
        self, kind: Kind, namespace: str | None, labels: str = "", fields: str = ""
    ) -> list[Json]:
        query = {"labelSelector": labels, "fieldSelector": fields}
        items: list[Json] = (await self.call("GET", kind.path(namespace), query=query))["items"]
        return items

    async def pages(
        self, kind: Kind, namespace: str, labels: str = ""
    ) -> AsyncIterator[Sequence[Json]]:
        async for page in self.listing(Selection(kind, namespace, labels)):
            yield page["items"]

    async def listing(self, selection: Selection) -> AsyncIterator[Json]:
        """Yields one consistent listing in pages, since a thousand objects parse to 100 MB."""
        query = selection.query | {"limit": str(_PAGE)}
        while True:
            page = await self.call("GET", selection.path, query=query)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def create(self, kind: Kind, namespace: str | None, body: Json) -> Json:
        return await self.call("POST", kind.path(namespace), body)

    async def patch(self, kind: Kind, namespace: str | None, name: str, body: Json) -> Json:
        path = kind.path(namespace, name)
        return await self.call("PATCH", path, body, content_type="application/merge-patch+json")

    async def apply(self, kind: Kind, namespace: str, body: Json, manager: str) -> Json:
        """Server-side apply: it removes the fields that this manager set before and now omits."""
        path = kind.path(namespace, body["metadata"]["name"])
        query = {"fieldManager": manager, "force": "true"}
        return await self.call("PATCH", path, body, query, "application/apply-patch+yaml")

    async def replace_status(self, kind: Kind, namespace: str, name: str, body: Json) -> Json:
        return await self.call("PUT", kind.path(namespace, name, "status"), body)

    async def delete(self, kind: Kind, namespace: str, name: str, options: Json) -> None:
        await self.call("DELETE", kind.path(namespace, name), options)

    async def watch(self, kind: Kind) -> AsyncIterator[Json]:
        """Yields every object as an ADDED event, then the changes, until the server hangs up."""
        # Without a version, the server waits for its cache, which on an old etcd never catches up.
        query = {"watch": "true", "resourceVersion": "0", "timeoutSeconds": str(_WATCH_SECONDS)}
        async with self._request("GET", kind.path(None), query, _WATCH_SECONDS + 5) as response:
            async for line in response.content:
                yield json.loads(line)

    @asynccontextmanager
    async def changes(
        self, selection: Selection, version: str, seconds: int
    ) -> AsyncIterator[AsyncIterator[Json]]:
        """Opens a watch for the events after `version`. The server ends it after `seconds`."""
        if self._watch_connections is None:
            # Calls share 100 connections, which the watches of many namespaces would use up.
            self._watch_connections = RESTClientObject(self._api.configuration)
            self._watch_connections.maxsize = 0
        query = selection.query | {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        limit, over = seconds + _HANG_UP_SECONDS, self._watch_connections
        async with self._request("GET", selection.path, query, limit, over=over) as response:
            yield (_event(line) async for line in response.content)

    async def call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: dict[str, str] | None = None,
        content_type: str = _JSON,
    ) -> Json:
        request = self._request(method, path, query, _TIMEOUT_SECONDS, body, content_type)
        async with request as response:
            answer: Json = json.loads(await response.read())
        return answer

    async def stream(
        self, path: str, query: dict[str, str], seconds: float, *, lines: bool = True
    ) -> AsyncGenerator[bytes, None]:
        """Yields an answer as it arrives: a watch line by line, or a log in pieces of any size."""
        async with self._request("GET", path, query, seconds) as response:
            async for piece in response.content if lines else response.content.iter_any():
                yield piece

    @asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None,
        seconds: float,
        body: Json | None = None,
        content_type: str = _JSON,
        over: RESTClientObject | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response. Any failure, also while reading, becomes an ApiError."""
        try:
            # The body goes round the serializer, which would copy it value by value.
            _, url, headers, *_ = await self._api.param_serialize(
                method,
                path,
                query_params=list((query or {}).items()),
                header_params={"Accept": _JSON, "Content-Type": content_type},
                auth_settings=["BearerToken"],
            )
            rest = over or self._api.rest_client
            answer = await rest.request(method, url, headers, body, _request_timeout=float(seconds))
            async with answer.response as response:
                if response.status >= 400:
                    raise _refused(response.status, await response.read(), path)
                yield response
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            message = f"The API server did not answer {method} {path}: {error!r}"
            raise ApiError(0, message) from error


def _event(line: bytes) -> Json:
    event: Json = json.loads(line)
    if event["type"] == "ERROR":
        raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
    return event


def _refused(status: int, data: bytes, path: str) -> ApiError:
    try:
        answer = json.loads(data)
        message = str(answer.get("message", answer))
    except (ValueError, AttributeError):
        # A path that no API serves is answered in plain text, and so is a proxy's own fault.
        text = data[:200].decode(errors="replace").strip()
        message = f"The API server answered {path} with {status}: {text}"
        return (NotServed if status == 404 else ApiError)(status, message)
    return {404: Gone, 409: Conflict}.get(status, ApiError)(status, message)
