"""Takes stock of a store. What is not ours by both its place and its record is left out."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast, get_args

from triton_lora.errors import Refusal
from triton_lora.identity import layout
from triton_lora.identity.manifests import (
    Artifact,
    Bundle,
    BundleKind,
    Copy,
    Publication,
    Record,
    Retention,
)
from triton_lora.identity.names import DIGEST_LENGTH
from triton_lora.store.gc.inventory import Inventory, Item, ItemKind
from triton_lora.store.model_store import ModelStore, in_parallel
from triton_lora.store.s3 import AccessDenied, OpenUpload, StoredObject

_PRIVATE = re.escape(layout.PRIVATE)
_BUNDLE = rf"{_PRIVATE}/(?P<kind>{'|'.join(get_args(BundleKind))})/(?P<name>[0-9a-f]{{64}})"
_UPLOAD_NAME = "[0-9a-f]{12}"
_MODEL = rf"(?P<name>[a-z][-a-z0-9]*--[0-9a-f]{{{DIGEST_LENGTH}}})"

_MANIFEST = re.compile(rf"{_BUNDLE}/manifest\.json")
_UPLOADED = re.compile(
    rf"{_BUNDLE}/(?P<upload>{_UPLOAD_NAME})/(files/.+|index\.json|(probes|samples)\.safetensors)"
)
_MODEL_RECORD = re.compile(rf"{_PRIVATE}/(?P<folder>models|copies)/{_MODEL}\.json")
_MODEL_FILE = re.compile(rf"{_MODEL}/(config\.pbtxt|1/(?P<file>.+))")
_LOG = re.compile(
    rf"{_PRIVATE}/logs/(?P<name>[-a-z0-9]+)/[0-9]{{8}}T[0-9]{{6}}Z-[0-9a-f]{{4}}\.log"
)
_TIMING = re.compile(rf"{_PRIVATE}/timing/(?P<name>[0-9a-f]{{64}})")
_RETENTION = re.compile(rf"{re.escape(layout.RETAINED)}[^/]+/[^/]+/[^/]+\.json")


class Surveyor:
    """Blocks. After the first time it reads only the records that have changed."""

    def __init__(self, store: ModelStore) -> None:
        self.store = store
        self._known: dict[StoredObject, Record | Refusal | None] = {}

    def survey(self) -> Inventory:
        objects = self.store.objects()
        wanted = [each for each in objects if _record_type(each.key)]
        self._known = dict(zip(wanted, in_parallel(self._read, wanted), strict=True))
        records = {each.key: record for each, record in self._known.items() if record}
        return take_stock(objects, records, self._open_uploads())

    def _read(self, entry: StoredObject) -> Record | Refusal | None:
        try:
            return self._known.get(entry) or self.store.read(
                entry.key, _record_type(entry.key) or Record
            )
        except Refusal as refusal:
            return refusal

    def _open_uploads(self) -> list[OpenUpload]:
        # It takes a right of its own, and all else can be collected without it.
        with suppress(AccessDenied):
            found = self.store.bucket.open_uploads(self.store.prefix)
            return [replace(each, key=each.key.removeprefix(self.store.prefix)) for each in found]
        return []


def take_stock(
    objects: Sequence[StoredObject],
    records: Mapping[str, Record | Refusal],
    open_uploads: Sequence[OpenUpload] = (),
) -> Inventory:
    """`records` has what each record's key holds, or why that cannot be read."""
    retained = {}
    for key, record in records.items():
        if isinstance(record, Retention):
            retained[key] = record
        elif isinstance(record, Refusal) and (
            key == layout.FORMAT_KEY or _RETENTION.fullmatch(key)
        ):
            raise record
    stock = _Stock(objects, records)
    newer = (
        key.startswith(f"{layout.PRIVATE}/artifacts/") and record.reason == "StoreFormatTooNew"
        for key, record in records.items()
        if isinstance(record, Refusal)
    )
    items = [*stock.models(), *stock.uploads(), *stock.side_files(), *stock.parts(open_uploads)]
    return Inventory(items, retained, any(newer))


def _record_type(key: str) -> type[Record] | None:
    if match := _MANIFEST.fullmatch(key):
        return Artifact if match["kind"] == "artifacts" else Bundle
    if match := _MODEL_RECORD.fullmatch(key):
        return Publication if match["folder"] == "models" else Copy
    if _RETENTION.fullmatch(key):
        return Retention
    return Record if key == layout.FORMAT_KEY else None


@dataclass(frozen=True)
class _Stock:
    objects: Sequence[StoredObject]
    records: Mapping[str, Record | Refusal]

    def models(self) -> Iterator[Item]:
        folders = defaultdict(list)
        for entry in self.objects:
            if match := _MODEL_RECORD.fullmatch(entry.key) or _MODEL_FILE.fullmatch(entry.key):
                folders[match["name"]].append(entry)
        for model, entries in folders.items():
            if (copy := self._copy_of(model, entries)) is None:
                continue
            keys = {
                layout.config_key(model),
                *(layout.model_file_key(model, n) for n in copy.files),
            }
            record = layout.publication_key(model)
            ours = [each for each in entries if each.key in keys or each.key in self.records]
            item = _item("models", model, f"{model}/", ours)
            yield replace(
                item,
                keys=tuple(key for key in item.keys if key in keys),
                record=record if record in self.records else None,
                copy=copy,
            )

    def uploads(self) -> Iterator[Item]:
        folders = defaultdict(list)
        for entry in self.objects:
            if match := _UPLOADED.fullmatch(entry.key):
                folders[match["kind"], match["name"], match["upload"]].append(entry)
            elif match := _MANIFEST.fullmatch(entry.key):
                bundle = self.records.get(entry.key)
                if isinstance(bundle, Bundle) and re.fullmatch(_UPLOAD_NAME, bundle.upload):
                    folders[match["kind"], match["name"], bundle.upload].append(entry)
        for (text, name, upload), entries in folders.items():
            kind = cast(BundleKind, text)
            manifest = layout.manifest_key(kind, name)
            bundle = self.records.get(manifest)
            if isinstance(bundle, Refusal):
                continue
            item = _item(kind, name, f"{layout.upload_folder(kind, name, upload)}/", entries)
            whole = manifest in item.keys
            yield replace(
                item,
                keys=tuple(key for key in item.keys if key != manifest),
                record=manifest if whole else None,
                upload=upload,
                artifact=bundle if whole and isinstance(bundle, Artifact) else None,
            )

    def side_files(self) -> Iterator[Item]:
        logs = defaultdict(list)
        for entry in self.objects:
            if match := _LOG.fullmatch(entry.key):
                logs[match["name"]].append(entry)
            elif match := _TIMING.fullmatch(entry.key):
                yield _item("timing", match["name"], entry.key, [entry])
        for job, entries in logs.items():
            yield _item("logs", job, f"{entries[0].key.rpartition('/')[0]}/", entries)

    def parts(self, open_uploads: Sequence[OpenUpload]) -> Iterator[Item]:
        for each in open_uploads:
            if match := _UPLOADED.fullmatch(each.key):
                kind, name = cast(BundleKind, match["kind"]), match["name"]
                if not isinstance(self.records.get(layout.manifest_key(kind, name)), Refusal):
                    yield Item(kind, name, each.key, each.started, multipart=each.id)
            elif match := _MODEL_FILE.fullmatch(each.key):
                copy = self._copy_of(match["name"], [])
                if copy and match["file"] in copy.files:
                    name = match["name"]
                    yield Item("models", name, each.key, each.started, multipart=each.id, copy=copy)

    def _copy_of(self, model: str, entries: Sequence[StoredObject]) -> Copy | None:
        copy = self.records.get(layout.copy_key(model))
        publication = self.records.get(layout.publication_key(model))
        if isinstance(copy, Refusal) or isinstance(publication, Refusal):
            return None
        if isinstance(copy, Copy):
            return copy
        if not isinstance(publication, Publication):
            return None
        # Earlier releases wrote the publication alone.
        artifact = self.records.get(layout.manifest_key("artifacts", publication.artifact))
        if isinstance(artifact, Artifact) and artifact.upload == publication.upload:
            files = list(artifact.files)
        else:
            matches = (_MODEL_FILE.fullmatch(each.key) for each in entries)
            files = [match["file"] for match in matches if match and match["file"]]
        return Copy(artifact=publication.artifact, upload=publication.upload, files=files)


def _item(kind: ItemKind, name: str, path: str, entries: Sequence[StoredObject]) -> Item:
    written, size = max(each.written for each in entries), sum(each.size for each in entries)
    return Item(kind, name, path, written, size, tuple(each.key for each in entries))
