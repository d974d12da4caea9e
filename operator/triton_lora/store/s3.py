"""An ObjectStore on S3, through boto3, with timeouts and our own error types."""

import base64
import hashlib
import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import boto3
import botocore.session
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.loaders import create_loader
from botocore.utils import parse_timestamp

from triton_lora.errors import Refusal, StoreError
from triton_lora.store.objects import AccessDenied, NotFound, ObjectStore, OpenUpload, StoredObject
from triton_lora.text import mounted, secret_text

_MIB = 2**20
_TRANSFER = TransferConfig(
    multipart_threshold=64 * _MIB, multipart_chunksize=32 * _MIB, io_chunksize=_MIB
)
# Smaller parts for copies: the server is silent until a part is done, which must not time out.
_COPY = TransferConfig(multipart_threshold=16 * _MIB, multipart_chunksize=16 * _MIB)
# Shared, because reading the description of S3's API takes a quarter of a second.
_DESCRIPTIONS = create_loader()
# With more attempts, a server that is down would hold up a reconcile.
QUICK_ATTEMPTS = 2
# For a server that is up but busy. The waits add up to 3 s at most, which a reconcile can afford.
_BUSY_ATTEMPTS = 5
_FIRST_WAIT_SECONDS = 0.2
_KEY_NAMES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_UNSUPPORTED = (400, 405, 501)
_DENIED = {"403", "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"}


@dataclass(frozen=True)
class Connection:
    """An S3 server and its keys. Without keys, boto3 finds the pod's own identity."""

    endpoint: str | None = None
    region: str | None = None
    access_key_id: str | None = field(default=None, repr=False)
    secret_access_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)

    @classmethod
    def from_secret(
        cls, endpoint: str | None, region: str | None, name: str, values: Mapping[str, str | bytes]
    ) -> Self:
        """Takes the keys from a Secret's data, or from the environment variables made of it."""
        key_id, key, token = (
            secret_text(os.fsencode(values.get(each, ""))) or None for each in _KEY_NAMES
        )
        if not (key_id and key):
            raise Refusal(
                "CredentialsMissing",
                f"The Secret {name} is missing or lacks AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY: create it with both keys.",
            )
        return cls(endpoint, region, key_id, key, token)

    @classmethod
    def from_folder(cls, endpoint: str | None, region: str | None, folder: Path | None) -> Self:
        """Takes the keys from a mounted Secret, or without one uses the pod's own identity."""
        if folder is None:
            return cls(endpoint, region)
        values = {name: mounted(folder / name) for name in _KEY_NAMES}
        try:
            return cls.from_secret(endpoint, region, f"at {folder}", values)
        except Refusal as refusal:
            # A refusal would fail the revision for good, but the fault is in the Secret.
            raise StoreError(refusal.reason, refusal.message) from refusal


class Bucket(ObjectStore):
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
        core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_time_in)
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
        self.endpoint = self._s3.meta.endpoint_url
        events = self._s3.meta.events
        for operation in ("PutObject", "UploadPart"):
            events.register(f"before-call.s3.{operation}", _add_md5)
        # The stubs do not know that this event's handlers return a value.
        events.register("needs-retry.s3", _wait_if_busy)  # type: ignore[arg-type]

    def create(self) -> None:
        with self._translated(""):
            self._s3.create_bucket(Bucket=self.name)

    def read(self, key: str) -> bytes | None:
        with self._translated(key), suppress(self._s3.exceptions.NoSuchKey):
            return self._s3.get_object(Bucket=self.name, Key=key)["Body"].read()
        return None

    def sha256(self, key: str) -> str | None:
        with self._translated(key), suppress(self._s3.exceptions.NoSuchKey):
            digest = hashlib.sha256()
            for piece in self._s3.get_object(Bucket=self.name, Key=key)["Body"].iter_chunks(_MIB):
                digest.update(piece)
            return digest.hexdigest()
        return None

    def read_range(self, key: str, start: int, count: int) -> Iterator[bytes]:
        with self._translated(key):
            wanted = f"bytes={start}-{start + count - 1}"
            body = self._s3.get_object(Bucket=self.name, Key=key, Range=wanted)["Body"]
            yield from body.iter_chunks(_MIB)

    def stat(self, key: str) -> StoredObject:
        with self._translated(key):
            head = self._s3.head_object(Bucket=self.name, Key=key)
        return StoredObject(key, head["ContentLength"], head["ETag"], head["LastModified"])

    def write(self, key: str, data: bytes) -> None:
        with self._translated(key):
            self._s3.put_object(Bucket=self.name, Key=key, Body=data)

    def write_once(self, key: str, data: bytes) -> bool:
        # Google Cloud Storage ignores the condition, so there only this read protects the key.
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
        """Returns False if the server cannot, like Google's, which copies any size at once."""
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
            # MinIO treats the prefix as a whole key, so there we list all uploads and filter.
            return under(prefix) or (under("") if prefix else [])

    def abort(self, key: str, upload_id: str) -> None:
        with self._translated(key), suppress(self._s3.exceptions.NoSuchUpload):
            self._s3.abort_multipart_upload(Bucket=self.name, Key=key, UploadId=upload_id)

    @contextmanager
    def _translated(self, key: str) -> Iterator[None]:
        try:
            yield
        except (ClientError, BotoCoreError, Boto3Error) as error:
            raise _store_error(error, f"s3://{self.name}/{key} at {self.endpoint}") from error


def _store_error(error: Exception, place: str) -> StoreError:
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


def _time_in(text: str) -> datetime:
    """Parses a listing's times itself, since botocore spends most of a listing's CPU on them."""
    return datetime.fromisoformat(text) if text.endswith("Z") else parse_timestamp(text)


def _add_md5(params: dict[str, Any], **_: Any) -> None:
    """Adds Content-MD5: AWS needs a checksum under Object Lock, and every server knows this one."""
    body, digest = params["body"], hashlib.md5(usedforsecurity=False)
    if isinstance(body, bytes):
        digest.update(body)
    else:
        start = body.tell()
        while piece := body.read(_MIB):
            digest.update(piece)
        body.seek(start)
    params["headers"]["Content-MD5"] = base64.b64encode(digest.digest()).decode()


def _wait_if_busy(response: Any, attempts: int, **_: Any) -> float | None:
    """Returns the seconds until the next attempt, if the server is up and asks for one."""
    if response is None or attempts >= _BUSY_ATTEMPTS:
        return None
    answer, parsed = response
    # AWS answers this while another conditional write or a delete of the same key is under way.
    is_racing = parsed.get("Error", {}).get("Code") == "ConditionalRequestConflict"
    if is_racing or answer.status_code in (429, 500, 503):
        return random.uniform(0, _FIRST_WAIT_SECONDS * 2 ** (attempts - 1))
    return None
