"""Removes items from a store, in steps after each of which the store is sound. All of it blocks."""

from collections.abc import Sequence

from triton_lora.errors import Refusal
from triton_lora.identity import layout
from triton_lora.identity.manifests import Bundle, Publication, Record
from triton_lora.store.gc.inventory import Item
from triton_lora.store.model_store import ModelStore


class Sweep:
    """First hides items by taking their records away. Then each is either restored or erased."""

    def __init__(self, store: ModelStore) -> None:
        self._store = store
        self._hidden: dict[str, bytes] = {}

    def hide(self, item: Item) -> None:
        if item.record is None:
            return
        data = self._store.bucket.read(self._store.prefix + item.record)
        if data is None or not _is_about(data, item):
            return
        if item.copy:
            # Or a crash would leave a folder of an earlier release that nothing shows to be ours.
            self._store.write(layout.copy_key(item.name), item.copy)
        self._hidden[item.record] = data
        self._store.delete([item.record])

    def erase(self, item: Item) -> bool:
        """False where it has been made whole since the survey."""
        store = self._store
        self._hidden.pop(item.record or "", None)
        if item.multipart:
            store.bucket.abort(store.prefix + item.path, item.multipart)
            return True
        if self._is_whole(item):
            return False
        store.delete(item.keys)
        if item.copy:
            if self._is_whole(item):
                # Another process has published it under our hands, so it must be copied again.
                store.delete([layout.publication_key(item.name)])
            store.delete([layout.copy_key(item.name)])
        return True

    def restore(self, items: Sequence[Item] | None = None) -> None:
        """These, or all that was hidden and not erased."""
        keys = list(self._hidden) if items is None else [item.record for item in items]
        for key in reversed(keys):
            if key in self._hidden:
                self._store.bucket.write_once(self._store.prefix + key, self._hidden[key])
                del self._hidden[key]

    def _is_whole(self, item: Item) -> bool:
        if item.kind == "logs" or item.kind == "timing":
            return False
        try:
            if item.kind == "models":
                return self._store.read(layout.publication_key(item.name), Record) is not None
            bundle = self._store.find(item.kind, item.name, Bundle)
        except Refusal:
            return True
        return bundle is not None and bundle.upload == item.upload


def _is_about(record: bytes, item: Item) -> bool:
    try:
        if item.copy:
            return Publication.from_bytes(record, item.path).upload == item.copy.upload
        return Bundle.from_bytes(record, item.path).upload == item.upload
    except Refusal:
        return False
