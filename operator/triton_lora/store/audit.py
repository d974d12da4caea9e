"""Lists the bundles that a store still has whole. A lifecycle rule deletes object by object."""

from contextlib import suppress
from typing import NamedTuple, get_args

from triton_lora.errors import Refusal
from triton_lora.identity import layout
from triton_lora.identity.manifests import Bundle, BundleKind, StoredFile
from triton_lora.identity.needs import Need
from triton_lora.store.model_store import ModelStore, in_parallel
from triton_lora.store.objects import StoredObject


class Contents(NamedTuple):
    paths: set[str]
    """The `Need.path` of each whole bundle, and of its upload."""
    torn: int
    """How many bundles lacked a file."""
    has_owner: bool


class _Listing(Bundle):
    """The files that a manifest of any kind names."""

    index: StoredFile | None = None
    probes: StoredFile | None = None

    def file_keys(self) -> tuple[str, ...]:
        return tuple(e.key for e in (*self.files.values(), self.index, self.probes) if e)


class _Manifest(NamedTuple):
    need: Need
    keys: tuple[str, ...]


class Auditor:
    def __init__(self, store: ModelStore) -> None:
        self._store = store
        self._manifests: dict[StoredObject, _Manifest | None] = {}
        """Each version of a manifest is read once, so that later audits cost only the listing."""

    def audit(self) -> Contents:
        """Removes the manifest of each bundle that lacks a file, so that a Job stores it again."""
        objects = self._store.objects(f"{layout.PRIVATE}/")
        keys = {each.key for each in objects}
        entries = [each for each in objects if each.key == layout.manifest_of(each.key)]
        self._manifests = dict(zip(entries, in_parallel(self._read, entries), strict=True))
        paths, torn = set[str](), 0
        for need, files in filter(None, self._manifests.values()):
            # A listing is no snapshot: it can miss a file that was written while it ran.
            if any(key not in keys and not self._store.objects(key) for key in files):
                torn += self._give_up(need)
            else:
                paths |= {need.path, need._replace(upload=None).path}
        return Contents(paths, torn, any(key.startswith(layout.OWNERS) for key in keys))

    def glance(self) -> Contents:
        """Goes by the listing alone, so it finds a lost bundle but not a lost file of one."""
        keys = {each.key for each in self._store.objects(f"{layout.PRIVATE}/")}
        manifests = {key for key in keys if key == layout.manifest_of(key)}
        paths = {
            layout.upload_of(k).rstrip("/") for k in keys if layout.manifest_of(k) in manifests
        }
        paths |= {key.rpartition("/")[0] for key in manifests}
        return Contents(paths - manifests, 0, any(key.startswith(layout.OWNERS) for key in keys))

    def _read(self, entry: StoredObject) -> _Manifest | None:
        if known := self._manifests.get(entry):
            return known
        _, folder, key, _ = entry.key.split("/")
        kind: BundleKind | None = next((e for e in get_args(BundleKind) if e == folder), None)
        # A damaged manifest, or one of a later release, is reported by whoever needs it.
        with suppress(Refusal):
            if kind and (bundle := self._store.read(entry.key, _Listing)):
                return _Manifest(Need(kind, key, bundle.upload), bundle.file_keys())
        return None

    def _give_up(self, need: Need) -> bool:
        """Returns False if the clean-up has removed the bundle, or a Job has replaced it."""
        bundle = self._store.find(need.kind, need.key, Bundle)
        if is_there := bundle is not None and bundle.upload == need.upload:
            self._store.delete([layout.manifest_key(need.kind, need.key)])
        return is_there


def has(store: ModelStore, need: Need) -> bool:
    """Reads the bundle's manifest. One that is unreadable is damaged, and not lost."""
    try:
        bundle = store.find(need.kind, need.key, Bundle)
    except Refusal:
        return True
    return bundle is not None and need.upload in (None, bundle.upload)
