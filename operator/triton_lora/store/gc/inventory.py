"""Groups a store's objects into the items that the clean-up keeps or removes.

An object counts as ours only if both its key and a record of ours say so.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal, cast, get_args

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
from triton_lora.identity.names import DIGEST_LENGTH, SHARED_MODEL
from triton_lora.store.objects import OpenUpload, StoredObject

# In the order of removal. What refers to something goes before it, so that no crash leaves a
# record without its files.
ItemKind = Literal[
    "models", "artifacts", "exports", "samples", "adapters", "bases", "timing", "logs"
]
_Records = Mapping[str, Record | Refusal]

_PRIVATE = re.escape(layout.PRIVATE)
_BUNDLE = rf"{_PRIVATE}/(?P<kind>{'|'.join(get_args(BundleKind))})/(?P<name>[0-9a-f]{{64}})"
_UPLOAD_NAME = "[0-9a-f]{12}"
_MODEL = rf"(?P<name>[a-z][-a-z0-9]*--[0-9a-f]{{{DIGEST_LENGTH}}}|{SHARED_MODEL})"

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


@dataclass(frozen=True)
class Item:
    """A model's folder, one upload of a bundle, a Job's logs, a cache, or a multipart upload."""

    kind: ItemKind
    name: str
    """The model's or the Job's name, or the bundle's or the cache's key."""
    path: str
    written: datetime
    size: int = 0
    keys: tuple[str, ...] = ()
    record: str | None = None
    """The key of the manifest or publication that marks it as complete, if there is one."""
    upload: str | None = None
    multipart: str | None = None
    """The server's id for the unfinished upload of the one file at `path`."""
    artifact: Artifact | None = None
    copy: Copy | None = None

    @property
    def id(self) -> str:
        return f"{self.path}?{self.multipart}" if self.multipart else self.path


@dataclass(frozen=True)
class Inventory:
    items: Sequence[Item] = ()
    retained: Mapping[str, Retention] = field(default_factory=dict)
    """The retention records, by key."""
    has_newer_artifacts: bool = False
    """A later release wrote an artifact, so any export may be in use."""


def inventory_of(
    objects: Sequence[StoredObject], records: _Records, open_uploads: Sequence[OpenUpload]
) -> Inventory:
    """Builds the inventory. `records` has each record by its key, or why it cannot be read."""
    refused = [(record_type(key), e) for key, e in records.items() if isinstance(e, Refusal)]
    for model, refusal in refused:
        # Without the format record or a retention record, what must be kept is unknown.
        if model in (Record, Retention):
            raise refusal
    newer = any(model is Artifact and e.reason == "StoreFormatTooNew" for model, e in refused)
    retained = {key: each for key, each in records.items() if isinstance(each, Retention)}
    items = [
        *_models(objects, records),
        *_uploads(objects, records),
        *_logs_and_caches(objects),
        *_multiparts(open_uploads, records),
    ]
    return Inventory(items, retained, newer)


def record_type(key: str) -> type[Record] | None:
    if match := _MANIFEST.fullmatch(key):
        return Artifact if match["kind"] == "artifacts" else Bundle
    if match := _MODEL_RECORD.fullmatch(key):
        return Publication if match["folder"] == "models" else Copy
    if _RETENTION.fullmatch(key):
        return Retention
    return Record if key == layout.FORMAT_KEY else None


def _models(objects: Sequence[StoredObject], records: _Records) -> Iterator[Item]:
    folders = defaultdict(list)
    for entry in objects:
        if match := _MODEL_RECORD.fullmatch(entry.key) or _MODEL_FILE.fullmatch(entry.key):
            folders[match["name"]].append(entry)
    for model, entries in folders.items():
        if (copy := _copy_of(records, model)) is None:
            continue
        keys = {layout.config_key(model), *(layout.model_file_key(model, n) for n in copy.files)}
        ours = [each for each in entries if each.key in keys or each.key in records]
        item = _item("models", model, f"{model}/", ours, layout.publication_key(model))
        yield replace(item, copy=copy)


def _uploads(objects: Sequence[StoredObject], records: _Records) -> Iterator[Item]:
    folders = defaultdict(list)
    for entry in objects:
        if match := _UPLOADED.fullmatch(entry.key):
            folders[match["kind"], match["name"], match["upload"]].append(entry)
        elif match := _MANIFEST.fullmatch(entry.key):
            bundle = records.get(entry.key)
            if isinstance(bundle, Bundle) and re.fullmatch(_UPLOAD_NAME, bundle.upload):
                folders[match["kind"], match["name"], bundle.upload].append(entry)
    for (text, name, upload), entries in folders.items():
        kind = cast(BundleKind, text)
        manifest = layout.manifest_key(kind, name)
        bundle = records.get(manifest)
        if isinstance(bundle, Refusal):
            continue
        item = _item(kind, name, f"{layout.upload_folder(kind, name, upload)}/", entries, manifest)
        artifact = bundle if item.record and isinstance(bundle, Artifact) else None
        yield replace(item, upload=upload, artifact=artifact)


def _logs_and_caches(objects: Sequence[StoredObject]) -> Iterator[Item]:
    logs = defaultdict(list)
    for entry in objects:
        if match := _LOG.fullmatch(entry.key):
            logs[match["name"]].append(entry)
        elif match := _TIMING.fullmatch(entry.key):
            yield _item("timing", match["name"], entry.key, [entry])
    for job, entries in logs.items():
        yield _item("logs", job, f"{entries[0].key.rpartition('/')[0]}/", entries)


def _multiparts(open_uploads: Sequence[OpenUpload], records: _Records) -> Iterator[Item]:
    for each in open_uploads:
        if match := _UPLOADED.fullmatch(each.key):
            kind, name = cast(BundleKind, match["kind"]), match["name"]
            if not isinstance(records.get(layout.manifest_key(kind, name)), Refusal):
                yield Item(kind, name, each.key, each.started, multipart=each.id)
        elif match := _MODEL_FILE.fullmatch(each.key):
            copy = _copy_of(records, match["name"])
            if copy and match["file"] in copy.files:
                name = match["name"]
                yield Item("models", name, each.key, each.started, multipart=each.id, copy=copy)


def _copy_of(records: _Records, model: str) -> Copy | None:
    """Returns the record of a model's folder, unless either of its records cannot be read."""
    copy = records.get(layout.copy_key(model))
    publication = records.get(layout.publication_key(model))
    return copy if isinstance(copy, Copy) and not isinstance(publication, Refusal) else None


def _item(
    kind: ItemKind, name: str, path: str, entries: Sequence[StoredObject], record: str | None = None
) -> Item:
    """Makes an item of its files and records. It is complete if `record` is among them."""
    written, size = max(each.written for each in entries), sum(each.size for each in entries)
    files = tuple(each.key for each in entries if not record_type(each.key))
    is_complete = any(each.key == record for each in entries)
    return Item(kind, name, path, written, size, files, record if is_complete else None)
