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

from triton_lora.api.model import API_VERSION, Json
from triton_lora.api.resource import Resource
from triton_lora.errors import Outage

_TIMEOUT_SECONDS = 30.0
_WATCH_SECONDS = 600
_PAGE = 100
_JSON = "application/json"


class ApiError(Outage):
    def __init__(self, status: int, message: str) -> None:
        super().__init__("ApiError", message)
        self.status = status

    @property
    def is_rejection(self) -> bool:
        """Whether a quota, a policy or the schema refused the request, so a retry is no use."""
        return self.status in (400, 403, 422)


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

    @property
    def server(self) -> str:
        return str(self._api.configuration.host)

    def identifying_namespace(self, own: str) -> str:
        """Returns the namespace whose uid identifies this cluster, for an object in `own`."""
        return "kube-system"

    def session(self, *middlewares: "aiohttp.ClientMiddlewareType") -> aiohttp.ClientSession:
        """Returns a session for a library that sends its own requests, with the current token."""

        async def authorize(
            request: aiohttp.ClientRequest, send: "aiohttp.ClientHandlerType"
        ) -> aiohttp.ClientResponse:
            for each in (await self._api.configuration.auth_settings()).values():
                request.headers[each["key"]] = each["value"]
            return await send(request)

        connector = aiohttp.TCPConnector(limit=0, ssl=self._api.rest_client.ssl_context)
        return aiohttp.ClientSession(connector=connector, middlewares=(authorize, *middlewares))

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
        """Yields one consistent listing in pages, since a thousand objects parse to 100 MB."""
        query = {"limit": str(_PAGE), "labelSelector": labels}
        while True:
            page = await self.call("GET", kind.path(namespace), query=query)
            yield page["items"]
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def create(self, kind: Kind, namespace: str | None, body: Json) -> Json:
        return await self.call("POST", kind.path(namespace), body)

    async def patch(self, kind: Kind, namespace: str | None, name: str, body: Json) -> Json:
        path = kind.path(namespace, name)
        return await self.call("PATCH", path, body, content_type="application/merge-patch+json")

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
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response. Any failure, also while reading, becomes an ApiError."""
        try:
            request = await self._api.param_serialize(
                method,
                path,
                query_params=list((query or {}).items()),
                header_params={"Accept": _JSON, "Content-Type": content_type},
                body=body,
                auth_settings=["BearerToken"],
            )
            answer = await self._api.call_api(*request, _request_timeout=float(seconds))
            async with answer.response as response:
                if response.status >= 400:
                    raise _refused(response.status, await response.read(), path)
                yield response
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            message = f"The API server did not answer {method} {path}: {error!r}"
            raise ApiError(0, message) from error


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
