"""oci://: an ORAS artifact or an image, read from its registry with every digest checked."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from urllib.parse import urlencode

from pydantic import BaseModel, Field, ValidationError
from urllib3 import BaseHTTPResponse

from triton_lora.api.addresses import Address
from triton_lora.errors import Outage, Refusal
from triton_lora.sources.archives import Unpacker
from triton_lora.sources.origin import MIB, Origin, Transfer
from triton_lora.sources.schemes import web
from triton_lora.store.hashing import file_sha256

_TITLE = "org.opencontainers.image.title"
_PACKED_FOLDER = "io.deis.oras.content.unpack"
_WHITEOUT = ".wh."
_OPAQUE_WHITEOUT = ".wh..wh..opq"
# The OCI specification lets registries refuse a larger manifest.
_MAX_MANIFEST_BYTES = 4 * MIB
_MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)


class _Platform(BaseModel):
    os: str = ""
    architecture: str = ""


class _Descriptor(BaseModel):
    media_type: str = Field("", alias="mediaType")
    digest: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    size: int = Field(ge=0)
    annotations: dict[str, str] | None = None
    platform: _Platform = _Platform()

    @property
    def file_name(self) -> str | None:
        notes = self.annotations or {}
        return None if notes.get(_PACKED_FOLDER) == "true" else notes.get(_TITLE)


class _Manifest(BaseModel):
    layers: list[_Descriptor] = []
    manifests: list[_Descriptor] = []


class Artifact(Origin):
    def __init__(self, address: Address, transfer: Transfer) -> None:
        self._repository = Repository(address, transfer)
        manifest, digest = self._repository.manifest(address.revision or "latest")
        self.pinned = str(replace(address, revision=digest))
        if manifest.manifests:
            manifest, _ = self._repository.manifest(_only_image(manifest.manifests, address).digest)
        transfer.limits.check_files(len(manifest.layers), transfer.place)
        self._files: dict[str, _Descriptor | Path] = {}
        # An image's own system is full of links, and none of them is the model.
        unpacker = Unpacker(transfer, skip_links=True)
        # A tar has no listing, so all of it is fetched before anything is chosen.
        tars = (each for each in manifest.layers if not each.file_name and "tar" in each.media_type)
        transfer.expect(sum(each.size for each in tars))
        for layer in manifest.layers:
            if layer.file_name:
                self._files[layer.file_name.removeprefix("./")] = layer
            elif layer.media_type.endswith("zstd"):
                raise Refusal(
                    "CorruptArchive",
                    f"{address} has a layer compressed with zstd: push it with gzip.",
                )
            elif "tar" in layer.media_type:
                blob = self._repository.blob(layer.digest)
                self._overlay(unpacker.unpack(blob), unpacker.skipped)
                blob.unlink()
        self.sizes = {
            name: file.stat().st_size if isinstance(file, Path) else file.size
            for name, file in self._files.items()
        }

    def get(self, name: str) -> Path:
        file = self._files[name]
        return file if isinstance(file, Path) else self._repository.blob(file.digest)

    def announce(self, names: Collection[str], transfer: Transfer) -> None:
        super().announce([n for n in names if not isinstance(self._files[n], Path)], transfer)

    def _overlay(self, layer: dict[str, Path], links: Collection[str]) -> None:
        """Applies a layer. A whiteout or a link deletes that path from the lower layers."""
        deleted = set()
        for name in (*layer, *links):
            folder, _, tail = name.rpartition("/")
            is_opaque = tail == _OPAQUE_WHITEOUT
            deleted.add(PurePosixPath(folder, "" if is_opaque else tail.removeprefix(_WHITEOUT)))
        self._files = {
            name: file
            for name, file in self._files.items()
            if deleted.isdisjoint([PurePosixPath(name), *PurePosixPath(name).parents])
        }
        self._files.update(layer)


def _only_image(entries: list[_Descriptor], address: Address) -> _Descriptor:
    # Docker lists its attestations under the platform unknown/unknown.
    images = [entry for entry in entries if entry.platform.os != "unknown"]
    if len(images) > 1:
        # Always the same platform, so that the digest does not depend on the node.
        images = [i for i in images if i.platform == _Platform(os="linux", architecture="amd64")]
    if len(images) != 1:
        raise Refusal(
            "SourceAmbiguous",
            f"{address} is an index with no single manifest for linux/amd64: "
            "name one manifest by its digest.",
        )
    return images[0]


class Repository:
    def __init__(self, address: Address, transfer: Transfer) -> None:
        self._address = address
        self._transfer = transfer
        self._host = "registry-1.docker.io" if address.root == "docker.io" else address.root
        self._authorization = web.bearer_authorization(transfer.access.token)

    def manifest(self, reference: str) -> tuple[_Manifest, str]:
        """Returns a manifest and its digest. We compute the digest, and ignore the registry's."""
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
        try:
            return _Manifest.model_validate_json(body), digest
        except ValidationError:
            raise Refusal(
                "CorruptSource",
                f"{self._address} is not an OCI manifest with SHA-256 digests: "
                "check the registry's name, or push it again.",
            ) from None

    def blob(self, digest: str) -> Path:
        # Registries redirect to a CDN. Any host is safe, because the digest is checked.
        with self._get(f"blobs/{digest}", lambda _: True) as response:
            path = self._transfer.save(response.stream(MIB))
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
                # A server that we were redirected to must not choose where the password goes.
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
        scope = f"repository:{self._address.path}:pull"
        query = {"service": fields.get("service", ""), "scope": scope}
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
