"""The records by which an adapter's files outlast it. All of it blocks."""

from collections.abc import Mapping

from triton_lora.artifacts import layout
from triton_lora.artifacts.manifests import Retention
from triton_lora.clients.model_store import ModelStore


def retain(store: ModelStore, retention: Retention, known: Mapping[str, Retention]) -> None:
    """`known` has the records that the store is known to hold."""
    key = layout.retention_key(retention.namespace, retention.adapter, retention.uid)
    if known.get(key) != retention:
        store.write(key, retention)


def release(store: ModelStore, namespace: str, adapter: str) -> None:
    """What every adapter of this name has left."""
    folder = layout.retention_folder(namespace, adapter)
    store.delete([each.key for each in store.objects(folder)])
