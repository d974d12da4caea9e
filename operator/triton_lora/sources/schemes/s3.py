"""s3://: one key, or everything below a prefix."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from triton_lora.api.addresses import Address
from triton_lora.errors import Outage, Refusal, StoreError
from triton_lora.identity.layout import PRIVATE
from triton_lora.lora.extra_files.sentence_modules import MODULES
from triton_lora.sources.origin import Origin, Transfer, changed_meanwhile
from triton_lora.sources.selection import module_neighbours, neighbours, stands_for_folder
from triton_lora.store.objects import AccessDenied, NotFound, StoredObject
from triton_lora.store.s3 import Bucket, Connection


class S3Objects(Origin):
    def __init__(self, address: Address, transfer: Transfer) -> None:
        if PRIVATE in address.segments:
            raise Refusal(
                "SourceNotAllowed",
                f"{address} is in the private part of a model store: name your own upload.",
            )
        self._address = address
        self._transfer = transfer
        self._bucket = Bucket(address.root, transfer.access.s3 or Connection())
        with self._translated():
            self._objects = self._named_object() or self._folder()
        if not self._objects:
            raise Refusal(
                "SourceNotFound",
                f"{address} is neither a key nor a folder at {self._bucket.endpoint}: "
                "check the path, or upload the files.",
            )
        self.sizes = {name: entry.size for name, entry in self._objects.items()}

    def get(self, name: str) -> Path:
        return self._download(self._objects[name])

    def _download(self, entry: StoredObject) -> Path:
        target = self._transfer.new_path()
        with self._translated():
            try:
                self._bucket.download(entry.key, target, self._transfer.advance)
            except NotFound as error:
                raise changed_meanwhile(self._transfer.place) from error
        return target

    def require_unchanged(self, names: Collection[str]) -> None:
        # Checked after the last download. A condition on each download would still allow the config
        # of one upload with the weights of the next.
        with self._translated():
            now = self._named_object() if self.named else self._folder()
        if any(now.get(name) != self._objects[name] for name in names):
            raise changed_meanwhile(self._transfer.place)

    def _named_object(self) -> dict[str, StoredObject]:
        entry = self._stat(self._address.path) if self._address.path else None
        # Some tools mark a folder with an empty object of its name.
        if not entry or not entry.size:
            return {}
        folder, slash, self.named = entry.key.rpartition("/")
        objects = {self.named: entry}
        kind, listed = self._transfer.kind, {}
        if stands_for_folder(self.named, kind):
            # Credentials may allow reading only, and the top of a bucket may hold too much.
            with suppress(AccessDenied, Refusal):
                listed = self._below(folder + slash)

        def ask_for(names: Iterable[str]) -> None:
            for name in names:
                neighbour = replace(self._address, path=folder + slash + name)
                permitted = self._transfer.access.permits(neighbour, self._address)
                if permitted and (found := listed.get(name) or self._stat(neighbour.path)):
                    objects[name] = found

        ask_for(listed or neighbours(self.named, kind))
        if not listed and MODULES in objects:
            ask_for(module_neighbours(self._download(objects[MODULES]), self._transfer))
        return objects

    def _folder(self) -> dict[str, StoredObject]:
        # The slash keeps the prefix v2 from matching v20.
        return self._below(self._address.path and f"{self._address.path}/")

    def _below(self, prefix: str) -> dict[str, StoredObject]:
        objects = {}
        for count, entry in enumerate(self._bucket.objects(prefix), start=1):
            self._transfer.limits.check_files(count, self._transfer.place)
            if PRIVATE not in entry.key.split("/"):
                objects[entry.key.removeprefix(prefix)] = entry
        return objects

    def _stat(self, key: str) -> StoredObject | None:
        # To those who may not list a bucket, S3 says "denied" of a key that does not exist.
        with suppress(NotFound, AccessDenied):
            return self._bucket.stat(key)
        return None

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except AccessDenied as error:
            raise Refusal("SourceDenied", error.message) from error
        except NotFound as error:
            raise Refusal("SourceNotFound", f"{error.message} Check the bucket's name.") from error
        except StoreError as error:
            raise Outage("SourceUnreachable", error.message) from error
