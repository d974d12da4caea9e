"""The model store: bundles of files behind manifests, and the model folders that Triton reads."""

import copy
import hashlib
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from triton_lora.api.addresses import parse_address
from triton_lora.errors import Refusal
from triton_lora.identity import layout
from triton_lora.identity.manifests import (
    Artifact,
    Bundle,
    BundleKind,
    Copy,
    Publication,
    Record,
    StoredFile,
)
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.store.hashing import file_sha256
from triton_lora.store.objects import NotFound, ObjectStore, OpenUpload, StoredObject
from triton_lora.store.s3 import QUICK_ATTEMPTS, Bucket, Connection

R = TypeVar("R", bound=Record)
B = TypeVar("B", bound=Bundle)
E = TypeVar("E", StoredObject, OpenUpload)
T = TypeVar("T")
U = TypeVar("U")


class ModelStore:
    """One prefix of a bucket. All keys are relative to that prefix. Every method blocks."""

    def __init__(
        self,
        uri: str,
        connection: Connection,
        read_timeout: float = 60,
        attempts: int = QUICK_ATTEMPTS,
    ) -> None:
        name = parse_address(uri).root
        self.bucket: ObjectStore = Bucket(name, connection, read_timeout, attempts)
        self.endpoint = self.bucket.endpoint
        self.prefix = _prefix_of(uri)

    def at(self, uri: str) -> Self:
        """Returns the store at another prefix of the same bucket."""
        other = copy.copy(self)
        other.prefix = _prefix_of(uri)
        return other

    def check(self) -> None:
        """Reads the format record, or writes it. Triton refuses to start on an empty prefix."""
        if not self.has_format():
            self.write_once(layout.FORMAT_KEY, Record().to_bytes())

    def has_format(self) -> bool:
        return self.read(layout.FORMAT_KEY, Record) is not None

    def find(self, kind: BundleKind, identity: str, model: type[B]) -> B | None:
        return self.read(layout.manifest_key(kind, identity), model)

    def require(self, kind: BundleKind, identity: str, model: type[B]) -> B:
        if bundle := self.find(kind, identity, model):
            return bundle
        raise Refusal(
            "StoreIncomplete",
            f"{self.uri(layout.manifest_key(kind, identity))} was removed from the store: restore "
            "it, or create the resource that it came from again.",
        )

    def begin(self, kind: BundleKind, identity: str) -> "Upload":
        return Upload(self, kind, identity)

    def read_file(self, file: StoredFile) -> bytes:
        data = self.read_bytes(file.key)
        if data is None or hashlib.sha256(data).hexdigest() != file.sha256:
            raise self._damaged(file)
        return data

    def download(
        self,
        bundle: Bundle,
        folder: Path,
        on_bytes: Callable[[int], None] | None = None,
        nearby: Callable[[str], Path | None] = lambda digest: None,
    ) -> Path:
        """Downloads and verifies every file. `on_bytes` is called by one thread at a time.

        `nearby` finds a local file that had this digest. It is copied instead, if it still has.
        """
        received, counting = dict.fromkeys(bundle.files, 0), threading.Lock()

        def count(name: str, size: int) -> None:
            with counting:
                received[name] += size
                # A file that was replaced by a huge one must not fill the disk.
                if received[name] > bundle.files[name].size:
                    raise self._damaged(bundle.files[name])
                if on_bytes:
                    on_bytes(size)

        def download_one(name: str) -> None:
            file = bundle.files[name]
            if _is_copied(nearby(file.sha256), folder / name, file):
                count(name, file.size)
                return
            try:
                self.bucket.download(self._key(file.key), folder / name, partial(count, name))
            except NotFound as error:
                raise self._damaged(file) from error
            if file_sha256(folder / name) != file.sha256:
                raise self._damaged(file)

        for name, file in bundle.files.items():
            inside = _stays_inside(name) and _stays_inside(file.key)
            if not (inside and file.key.startswith(f"{layout.PRIVATE}/")):
                raise Refusal(
                    "StoreCorrupt",
                    f"The manifest of the upload {bundle.upload} in {self.uri('')} names a place "
                    f"outside its folders ({name[:200]!r} from {file.key[:200]!r}): delete that "
                    "manifest and retry, so that it is made again.",
                )
        in_parallel(download_one, bundle.files)
        return folder

    def publish(self, model: str, key: str, artifact: Artifact, folder: ModelFolder) -> None:
        """Copies an artifact into a model's folder, unless that folder is already complete."""
        files = artifact.only(folder.member).files

        def copy_one(name: str) -> None:
            try:
                self.copy(files[name].key, layout.model_file_key(model, name))
            except NotFound as error:
                raise self._damaged(files[name]) from error

        if self.read(layout.publication_key(model), Publication):
            return
        begun = Copy(artifact=key, upload=artifact.upload, files=[*files, *folder.texts])
        self.write(layout.copy_key(model), begun)
        in_parallel(copy_one, files)
        for name, text in folder.texts.items():
            self.write_bytes(layout.model_file_key(model, name), text.encode())
        self.write_bytes(layout.config_key(model), folder.config.encode())
        record = Publication(artifact=key, upload=artifact.upload)
        self.write_once(layout.publication_key(model), record.to_bytes())

    def read_timings(self, identity: str) -> bytes:
        return self.read_bytes(layout.timing_cache_key(identity)) or b""

    def write_timings(self, identity: str, data: bytes) -> None:
        self.write_bytes(layout.timing_cache_key(identity), data)

    def write_log(self, job: str, attempt: str, text: bytes) -> None:
        self.write_bytes(layout.log_key(job, attempt), text)

    def read(self, key: str, model: type[R]) -> R | None:
        data = self.read_bytes(key)
        return None if data is None else model.from_bytes(data, self.uri(key))

    def write(self, key: str, record: Record) -> None:
        self.write_bytes(key, record.to_bytes())

    def read_bytes(self, key: str) -> bytes | None:
        return self.bucket.read(self._key(key))

    def read_range(self, key: str, start: int, count: int) -> Iterator[bytes]:
        return self.bucket.read_range(self._key(key), start, count)

    def sha256(self, key: str) -> str | None:
        return self.bucket.sha256(self._key(key))

    def write_bytes(self, key: str, data: bytes) -> None:
        self.bucket.write(self._key(key), data)

    def write_once(self, key: str, data: bytes) -> None:
        self.bucket.write_once(self._key(key), data)

    def upload(self, path: Path, key: str) -> None:
        self.bucket.upload(path, self._key(key))

    def copy(self, source: str, key: str) -> None:
        self.bucket.copy(self._key(source), self._key(key))

    def delete(self, keys: Iterable[str]) -> None:
        in_parallel(self.bucket.delete, map(self._key, keys))

    def abort(self, key: str, upload_id: str) -> None:
        self.bucket.abort(self._key(key), upload_id)

    def objects(self, folder: str = "") -> list[StoredObject]:
        return self._relative(self.bucket.objects(self._key(folder)))

    def open_uploads(self) -> list[OpenUpload]:
        return self._relative(self.bucket.open_uploads(self.prefix))

    def uri(self, key: str) -> str:
        return f"s3://{self.bucket.name}/{self._key(key)}"

    def _key(self, key: str) -> str:
        return self.prefix + key

    def _relative(self, entries: Iterable[E]) -> list[E]:
        return [replace(each, key=each.key.removeprefix(self.prefix)) for each in entries]

    def _damaged(self, file: StoredFile) -> Refusal:
        return Refusal(
            "StoreCorrupt",
            f"{self.uri(file.key)} is missing or not as it was written: delete "
            f"{self.uri(layout.manifest_of(file.key))} and retry, so that it is made again.",
        )


class Upload:
    """One attempt at storing a bundle. Readers see nothing of it before `commit`."""

    def __init__(self, store: ModelStore, kind: BundleKind, identity: str) -> None:
        self.name = secrets.token_hex(6)
        self._store = store
        self._folder = layout.upload_folder(kind, identity, self.name)
        self._manifest = layout.manifest_key(kind, identity)

    def add_files(self, files: Mapping[str, Path]) -> dict[str, StoredFile]:
        def add(name: str) -> StoredFile:
            key, path = f"{self._folder}/files/{name}", files[name]
            self._store.upload(path, key)
            return StoredFile(key=key, size=path.stat().st_size, sha256=file_sha256(path))

        return dict(zip(files, in_parallel(add, files), strict=True))

    def add_folder(self, folder: Path) -> dict[str, StoredFile]:
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return self.add_files({path.relative_to(folder).as_posix(): path for path in paths})

    def add_bytes(self, name: str, data: bytes) -> StoredFile:
        key = f"{self._folder}/{name}"
        self._store.write_bytes(key, data)
        return StoredFile(key=key, size=len(data), sha256=hashlib.sha256(data).hexdigest())

    def commit(self, bundle: Bundle) -> None:
        """Writes the manifest, unless another attempt with the same inputs was first."""
        self._store.write_once(self._manifest, bundle.to_bytes())


def is_intact(bundle: Bundle, folder: Path) -> bool:
    def matches(name: str) -> bool:
        return (folder / name).is_file() and file_sha256(folder / name) == bundle.files[name].sha256

    return all(in_parallel(matches, bundle.files))


def _is_copied(source: Path | None, target: Path, file: StoredFile) -> bool:
    with suppress(FileNotFoundError):
        if source and source.stat().st_size == file.size:
            target.parent.mkdir(parents=True, exist_ok=True)
            if file_sha256(Path(shutil.copyfile(source, target))) == file.sha256:
                return True
            target.unlink()
    return False


def _stays_inside(path: str) -> bool:
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))


def _prefix_of(uri: str) -> str:
    path = parse_address(uri).path
    return f"{path}/" if path else ""


def in_parallel(function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, items))
