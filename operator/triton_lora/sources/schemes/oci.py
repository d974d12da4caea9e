"""oci://: an artifact whose layers are named files, as ORAS pushes it, or tars, as in an image."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, Field, ValidationError

from triton_lora.api.addresses import Address
from triton_lora.errors import Refusal
from triton_lora.sources.archives import Unpacker
from triton_lora.sources.origin import Origin, Transfer
from triton_lora.sources.schemes.registry import Repository

_TITLE = "org.opencontainers.image.title"
_PACKED_FOLDER = "io.deis.oras.content.unpack"
_WHITEOUT = ".wh."
_OPAQUE_WHITEOUT = ".wh..wh..opq"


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
        manifest, digest = self._manifest(address, address.revision or "latest")
        self.pinned = str(replace(address, revision=digest))
        if manifest.manifests:
            manifest, _ = self._manifest(address, _only_image(manifest.manifests, address).digest)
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

    def _manifest(self, address: Address, reference: str) -> tuple[_Manifest, str]:
        body, digest = self._repository.manifest(reference)
        try:
            return _Manifest.model_validate_json(body), digest
        except ValidationError:
            raise Refusal(
                "CorruptSource",
                f"{address} is not an OCI manifest with SHA-256 digests: "
                "check the registry's name, or push it again.",
            ) from None

    def _overlay(self, layer: dict[str, Path], links: Collection[str]) -> None:
        """A layer deletes what lies below it by holding a marker or a link in its place."""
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
