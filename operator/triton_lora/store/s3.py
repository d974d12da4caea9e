"""One S3 bucket, with deadlines, and errors sorted into those that pass and those that do not."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Self

import boto3
import botocore.session
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.loaders import create_loader

from triton_lora.errors import Refusal, StoreError, TritonLoraError
from triton_lora.store import s3_requests

_MIB = 2**20
_TRANSFER = TransferConfig(multipart_threshold=64 * _MIB, multipart_chunksize=32 * _MIB)
# A server copies parts side by side, and says nothing until one is done.
_COPY = TransferConfig(multipart_threshold=16 * _MIB, multipart_chunksize=16 * _MIB)
# Shared, because reading the description of S3's API takes a quarter of a second.
_DESCRIPTIONS = create_loader()
# With more, a server that is down would hold up a reconcile.
QUICK_ATTEMPTS = 2
_UNSUPPORTED = (400, 405, 501)
_DENIED = {"403", "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"}


class AccessDenied(StoreError):
    pass


class NotFound(StoreError):
    pass


@dataclass(frozen=True)
class Connection:
    """Without keys, boto3's own chain finds the pod's identity."""

    endpoint: str | None = None
    region: str | None = None
    access_key_id: str | None = field(default=None, repr=False)
    secret_access_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)

    @classmethod
    def from_secret(
        cls, endpoint: str | None, region: str | None, name: str, values: Mapping[str, str]
    ) -> Self:
        # A Secret made from a file or by `echo | base64` ends in a newline.
        key_id, key, token = (
            values.get(f"AWS_{each}", "").removeprefix("\ufeff").strip() or None
            for each in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
        )
        if not (key_id and key):
            raise Refusal(
                "CredentialsMissing",
                f"The Secret {name} is missing or lacks AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY: create it with both keys.",
            )
        return cls(endpoint, region, key_id, key, token)


@dataclass(frozen=True)
class StoredObject:
    key: str
    size: int
    etag: str
    written: datetime


@dataclass(frozen=True)
class OpenUpload:
    """A multipart upload that was neither completed nor aborted. No listing of objects shows it."""

    key: str
    id: str
    started: datetime


class Bucket:
    """Every method blocks."""

    def __init__(
        self,
        name: str,
        connection: Connection,
        read_timeout: float = 60,
        attempts: int = QUICK_ATTEMPTS,
    ) -> None:
        self.name = name
        self._copies_parts = True
        core = botocore.session.get_session()
        core.register_component("data_loader", _DESCRIPTIONS)
        self._s3 = boto3.Session(
            botocore_session=core,
            aws_access_key_id=connection.access_key_id,
            aws_secret_access_key=connection.secret_access_key,
            aws_session_token=connection.session_token,
            region_name=connection.region,
        ).client(
            "s3",
            endpoint_url=connection.endpoint,
            config=Config(
                connect_timeout=3,
                read_timeout=read_timeout,
                retries={"mode": "standard", "total_max_attempts": attempts},
                max_pool_connections=32,
                # Older S3-compatible servers reject the checksums that boto3 adds by default.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        )
        s3_requests.register(self._s3.meta.events)

    @property
    def endpoint(self) -> str:
        return self._s3.meta.endpoint_url

    def create(self) -> None:
        with self._translated(""):
            self._s3.create_bucket(Bucket=self.name)

    def read(self, key: str) -> bytes | None:
        """None where the bucket has no such key."""
        with self._translated(key):
            try:
                return self._s3.get_object(Bucket=self.name, Key=key)["Body"].read()
            except self._s3.exceptions.NoSuchKey:
                return None

    def sha256(self, key: str) -> str | None:
        """Of an object of any size. None where the bucket has no such key."""
        digest = hashlib.sha256()
        with self._translated(key):
            try:
                body = self._s3.get_object(Bucket=self.name, Key=key)["Body"]
            except self._s3.exceptions.NoSuchKey:
                return None
            while piece := body.read(_MIB):
                digest.update(piece)
        return digest.hexdigest()

    def read_range(self, key: str, start: int, count: int) -> Iterator[bytes]:
        with self._translated(key):
            wanted = f"bytes={start}-{start + count - 1}"
            body = self._s3.get_object(Bucket=self.name, Key=key, Range=wanted)["Body"]
            while piece := body.read(_MIB):
                yield piece

    def stat(self, key: str) -> StoredObject:
        with self._translated(key):
            head = self._s3.head_object(Bucket=self.name, Key=key)
        return StoredObject(key, head["ContentLength"], head["ETag"], head["LastModified"])

    def write(self, key: str, data: bytes) -> None:
        with self._translated(key):
            self._s3.put_object(Bucket=self.name, Key=key, Body=data)

    def write_once(self, key: str, data: bytes) -> bool:
        """False where another writer came first."""
        # Google Cloud Storage ignores the condition, so this look is all that protects a key there.
        if self.read(key) is not None:
            return False
        with self._translated(key):
            try:
                self._s3.put_object(Bucket=self.name, Key=key, Body=data, IfNoneMatch="*")
            except ClientError as error:
                if error.response["Error"]["Code"] == "PreconditionFailed":
                    return False
                raise
        return True

    def upload(self, path: Path, key: str) -> None:
        with self._translated(key):
            self._s3.upload_file(str(path), self.name, key, Config=_TRANSFER)

    def download(self, key: str, path: Path, on_bytes: Callable[[int], None] | None = None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._translated(key):
            self._s3.download_file(self.name, key, str(path), Config=_TRANSFER, Callback=on_bytes)

    def copy(self, source: str, key: str) -> None:
        with self._translated(source):
            if not (self._copies_parts and self._copy_in_parts(source, key)):
                origin = f"{self.name}/{source}"
                self._s3.copy_object(CopySource=origin, Bucket=self.name, Key=key)
                self._copies_parts = False

    def _copy_in_parts(self, source: str, key: str) -> bool:
        """False where the server cannot. Google's cannot, and copies any size in one request."""
        try:
            self._s3.copy({"Bucket": self.name, "Key": source}, self.name, key, Config=_COPY)
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if error.operation_name == "UploadPartCopy" and status in _UNSUPPORTED:
                return False
            raise
        return True

    def delete(self, key: str) -> None:
        with self._translated(key):
            self._s3.delete_object(Bucket=self.name, Key=key)

    def objects(self, prefix: str) -> Iterator[StoredObject]:
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        with self._translated(prefix):
            for page in pages:
                for entry in page.get("Contents", []):
                    yield StoredObject(
                        entry["Key"], entry["Size"], entry["ETag"], entry["LastModified"]
                    )

    def open_uploads(self, prefix: str) -> list[OpenUpload]:
        def under(asked: str) -> list[OpenUpload]:
            paginator = self._s3.get_paginator("list_multipart_uploads")
            return [
                OpenUpload(entry["Key"], entry["UploadId"], entry["Initiated"])
                for page in paginator.paginate(Bucket=self.name, Prefix=asked)
                for entry in page.get("Uploads", [])
                if entry["Key"].startswith(prefix)
            ]

        with self._translated(prefix):
            # MinIO takes a prefix for a whole key, and answers only where there is none.
            return under(prefix) or (under("") if prefix else [])

    def abort(self, key: str, upload_id: str) -> None:
        with self._translated(key), suppress(self._s3.exceptions.NoSuchUpload):
            self._s3.abort_multipart_upload(Bucket=self.name, Key=key, UploadId=upload_id)

    @contextmanager
    def _translated(self, key: str) -> Iterator[None]:
        try:
            yield
        except (ClientError, BotoCoreError, Boto3Error) as error:
            raise self._sorted(error, f"s3://{self.name}/{key} at {self.endpoint}") from error

    @staticmethod
    def _sorted(error: Exception, place: str) -> TritonLoraError:
        # The transfer manager wraps the server's answer in an error of its own.
        cause = error if isinstance(error, ClientError) else error.__context__
        code = cause.response["Error"].get("Code", "") if isinstance(cause, ClientError) else ""
        if code in _DENIED:
            return AccessDenied(
                "StoreUnreachable", f"Access to {place} is denied ({code}): check the credentials."
            )
        if code in ("404", "NoSuchKey", "NoSuchBucket"):
            return NotFound("StoreUnreachable", f"{place} does not exist ({code}).")
        return StoreError("StoreUnreachable", f"Cannot reach {place}: {error}")
