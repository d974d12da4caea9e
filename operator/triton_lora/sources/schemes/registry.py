"""The two reads of the OCI distribution API, with its login, and every digest checked."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

from urllib3 import BaseHTTPResponse

from triton_lora.api.addresses import Address
from triton_lora.errors import Outage, Refusal
from triton_lora.sources.digest import file_sha256
from triton_lora.sources.limits import MIB
from triton_lora.sources.origin import Transfer
from triton_lora.sources.schemes import web

# Registries themselves need take no larger manifest.
_MAX_MANIFEST_BYTES = 4 * MIB
_MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)


class Repository:
    def __init__(self, address: Address, transfer: Transfer) -> None:
        self._address = address
        self._transfer = transfer
        self._host = "registry-1.docker.io" if address.root == "docker.io" else address.root
        self._authorization = web.bearer_authorization(transfer.access.token)

    def manifest(self, reference: str) -> tuple[bytes, str]:
        """With its digest, which is ours and not what the registry says that it is."""
        with self._get(f"manifests/{reference}", self._may_follow) as response:
            body = response.read(_MAX_MANIFEST_BYTES + 1)
        if len(body) > _MAX_MANIFEST_BYTES:
            raise Refusal(
                "SourceTooLarge",
                f"The manifest of {self._address} is over {_MAX_MANIFEST_BYTES // MIB} MiB: "
                "push fewer files.",
            )
        digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
        if reference.startswith("sha256:"):
            self._check("manifest", digest, reference)
        return body, digest

    def blob(self, digest: str) -> Path:
        # Registries hand blobs over to a CDN. Wherever one comes from, the digest decides.
        with self._get(f"blobs/{digest}", lambda _: True) as response:
            path = web.save(response, self._transfer)
        self._check("layer", f"sha256:{file_sha256(path)}", digest)
        return path

    def _may_follow(self, target: Address) -> bool:
        own = Address("https", self._host, f"v2/{self._address.path}")
        return self._transfer.access.permits(target, own)

    @contextmanager
    def _get(self, path: str, may_follow: Callable[[Address], bool]) -> Iterator[BaseHTTPResponse]:
        # Any read may need a login, because a registry's tokens last only minutes.
        for may_log_in in (True, False):
            with web.get(
                f"https://{self._host}/v2/{self._address.path}/{path}",
                self._transfer.place,
                may_follow=may_follow,
                authorization=self._authorization,
                headers={"Accept": ", ".join(_MANIFEST_TYPES)},
            ) as response:
                # A server that we were sent on to must not choose where the password goes.
                from_registry = (response.url or "").startswith(f"https://{self._host}/")
                if not (response.status == 401 and may_log_in and from_registry):
                    web.require_success(response, self._transfer.place)
                    yield response
                    return
            self._authorization = self._log_in(response.headers.get("WWW-Authenticate", ""))

    def _log_in(self, challenge: str) -> str | None:
        basic = web.basic_authorization(self._transfer.access)
        if not challenge.lower().startswith("bearer "):
            return basic
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = fields.get("realm", "")
        if not realm.startswith("https://"):
            raise Refusal(
                "SourceNotAllowed",
                f"The registry of {self._address} asks for a login without TLS: "
                "give its token service an https:// address.",
            )
        query = {
            "service": fields.get("service", ""),
            "scope": f"repository:{self._address.path}:pull",
        }
        with web.get(
            f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}",
            self._transfer.place,
            may_follow=self._may_follow,
            authorization=basic,
        ) as response:
            web.require_success(response, self._transfer.place)
            body = response.read(MIB)
        try:
            answer = json.loads(body)
            return web.bearer_authorization(answer.get("token") or answer["access_token"])
        except (ValueError, KeyError, AttributeError):
            raise Outage(
                "SourceUnreachable", f"The token service of {self._address} gave no token."
            ) from None

    def _check(self, what: str, actual: str, expected: str) -> None:
        if actual != expected:
            raise Refusal(
                "DigestMismatch",
                f"The {what} {expected} of {self._address} arrived as {actual}: push it again.",
            )
