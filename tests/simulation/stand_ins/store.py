"""One bucket in memory, below the real ModelStore. Each request is a call over the network."""

from contextlib import nullcontext
from hashlib import md5, sha256
from types import SimpleNamespace

from tests.simulation.stand_ins.clock import block_on, now
from tests.simulation.stand_ins.network import Unreachable
from triton_lora.errors import StoreError
from triton_lora.store import model_store
from triton_lora.store.objects import NotFound, ObjectStore, StoredObject

URI = "s3://models/triton"
PREFIX = "triton/"


class SimulatedBucket(ObjectStore):
    name, endpoint = "models", "http://store.invalid"

    def __init__(self, network):
        self.data = {}
        self.on_loss = lambda key: None
        """Called before an object is deleted, or replaced by other bytes."""
        self._entries = {}
        self._network = network

    def install(self, patch):
        def upload_name(size):
            return f"{int(self._network.roll('upload') * 2**32):0{size * 2}x}"

        async def connect(host, port):
            if self._network.has("store down"):
                raise ConnectionRefusedError
            return None, SimpleNamespace(close=lambda: None)

        one_by_one = nullcontext(SimpleNamespace(map=map))
        patch.setattr(model_store, "Bucket", lambda *_, **__: self)
        patch.setattr(model_store, "ThreadPoolExecutor", lambda _: one_by_one)
        patch.setattr(model_store, "secrets", SimpleNamespace(token_hex=upload_name))
        patch.setattr("asyncio.open_connection", connect)

    def folder(self, name):
        """As Triton reads it."""
        if self._network.has("store down") or self._network.has("store hidden from Triton"):
            return None
        start = f"{PREFIX}{name}/"
        return {k.removeprefix(start): data for k, data in self.data.items() if k.startswith(start)}

    def expire(self, *parts):
        """Removes each object that has one of these in its key, as a lifecycle rule would."""
        self._network.note(f"* expire {parts}")
        for key in [key for key in self.data if any(each in key for each in parts)]:
            del self.data[key], self._entries[key]

    def read(self, key):
        return self._request("read", key, lambda: self.data.get(key))

    def sha256(self, key):
        return None if (data := self.read(key)) is None else sha256(data).hexdigest()

    def objects(self, prefix):
        def perform():
            return [self._entries[key] for key in sorted(self.data) if key.startswith(prefix)]

        return self._request("list", prefix, perform)

    def read_range(self, key, start, count):
        yield self._request("read", key, lambda: self._existing(key))[start : start + count]

    def download(self, key, path, on_bytes):
        data = self._request("read", key, lambda: self._existing(key))
        path.parent.mkdir(parents=True, exist_ok=True)
        on_bytes(path.write_bytes(data))

    def upload(self, path, key):
        self.write(key, path.read_bytes())

    def open_uploads(self, prefix):
        """Every upload here is one request, so none stays open."""
        return []

    def abort(self, key, upload_id):
        raise AssertionError(f"{key} has no open upload")

    def write(self, key, data):
        self._request("write", key, lambda: self._put(key, data))

    def write_once(self, key, data):
        return self._request("create", key, lambda: key not in self.data and self._put(key, data))

    def copy(self, source, key):
        self._request("copy to", key, lambda: self._put(key, self._existing(source)))

    def delete(self, key):
        def perform():
            if key in self.data:
                self.on_loss(key)
                del self.data[key], self._entries[key]

        self._request("delete", key, perform)

    def _existing(self, key):
        if key not in self.data:
            raise NotFound("StoreUnreachable", f"{key} does not exist (404).")
        return self.data[key]

    def _put(self, key, data):
        if self.data.get(key, data) != data:
            self.on_loss(key)
        self.data[key] = data
        self._entries[key] = StoredObject(key, len(data), md5(data).hexdigest(), now())
        return True

    def _request(self, verb, key, perform):
        what = f"{verb} {key.removeprefix(PREFIX)}"
        try:
            return block_on(
                self._network.call("store", what, perform, verb not in ("read", "list"))
            )
        except Unreachable:
            raise StoreError("StoreUnreachable", f"Cannot reach {self.endpoint}.") from None
