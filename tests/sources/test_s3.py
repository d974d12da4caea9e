"""Against real MinIO."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partialmethod

import pytest
from botocore.paginate import Paginator

from tests.sources.samples import (
    ADAPTER,
    ADAPTER_DIGEST,
    CLUTTER,
    WEIGHTS,
    fails,
    prefixes,
    read,
    under,
    zipped,
)
from tests.sources.servers import closed_port, minio_server
from triton_lora.errors import Outage
from triton_lora.sources import local_copy
from triton_lora.store.s3 import Bucket, Connection

_numbers = itertools.count()


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with minio_server(tmp_path_factory.mktemp("minio")) as connection:
        yield connection


@pytest.fixture
def bucket(minio, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    bucket = Bucket(f"bucket-{next(_numbers)}", minio)
    bucket.create()
    return bucket


def upload(bucket, files):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(bucket.write, files, files.values()))
    return f"s3://{bucket.name}"


def test_a_prefix_is_a_whole_folder_name(get, minio, bucket):
    root = upload(bucket, under("v2", ADAPTER | CLUTTER) | {"v20/a.bin": b"a", "v2.bin": b"a"})
    fetched = get(f"{root}/v2", s3=minio)
    assert (fetched.digest, fetched.resolved) == (ADAPTER_DIGEST, f"{root}/v2")
    with fails("SourceNotFound", "neither a key nor a folder"):
        get(f"{root}/v", s3=minio)


def test_a_key_can_be_an_archive_or_the_weights(get, minio, bucket):
    root = upload(bucket, under("a b", ADAPTER) | {"a.zip": zipped(ADAPTER)})
    weights = f"{root}/a b/adapter_model.safetensors"
    assert get(f"{root}/a.zip", s3=minio).digest == get(weights, s3=minio).digest == ADAPTER_DIGEST
    alone = get(weights, s3=minio, allowed=prefixes(weights))
    assert read(alone.path) == {"adapter_model.safetensors": WEIGHTS}


def test_the_adapter_is_found_on_the_second_page(get, minio, bucket, monkeypatch):
    small_pages = partialmethod(Paginator.paginate, PaginationConfig={"PageSize": 5})
    monkeypatch.setattr(Paginator, "paginate", small_pages)
    root = upload(bucket, ADAPTER | {f"{n}.png": b"" for n in range(5)})
    assert get(root, s3=minio).digest == ADAPTER_DIGEST


def test_the_private_part_of_a_store_is_never_read(get, minio, bucket):
    root = upload(bucket, under("store/.triton-lora/sources/a", ADAPTER))
    with fails("SourceNotAllowed", "private part"):
        get(f"{root}/store/.triton-lora/sources/a", s3=minio)
    with fails("SourceNotFound"):
        get(f"{root}/store", s3=minio)


@pytest.mark.parametrize("change", ["overwritten", "deleted"])
def test_an_upload_during_the_download_is_noticed(get, minio, bucket, monkeypatch, change):
    root = upload(bucket, ADAPTER)
    download = Bucket.download

    def download_then_change(self, key, *arguments):
        download(self, key, *arguments)
        if change == "deleted":
            bucket.delete("adapter_model.safetensors")
        else:
            bucket.write("adapter_config.json", b'{"r": 8}')

    monkeypatch.setattr(Bucket, "download", download_then_change)
    with fails("SourceChanged", error=Outage):
        get(root, s3=minio)


def test_a_listing_stops_at_the_limit(get, minio, bucket, small_limits):
    with fails("SourceTooLarge", "20 files"):
        get(upload(bucket, {str(n): b"" for n in range(21)}), s3=minio)


def test_failures_are_sorted(get, minio, bucket, monkeypatch):
    root = upload(bucket, under("a", ADAPTER))
    with fails("SourceDenied") as caught:
        get(f"{root}/a", s3=replace(minio, secret_access_key="WRONG-SECRET"))
    assert "WRONG-SECRET" not in caught.value.message
    with fails("SourceNotFound", "NoSuchBucket"):
        get("s3://no-such-bucket/a", s3=minio)
    with closed_port() as port, fails("SourceUnreachable", error=Outage):
        get(root, s3=replace(minio, endpoint=f"http://127.0.0.1:{port}"))


def test_without_keys_the_identity_of_the_process_is_used(get, minio, bucket, monkeypatch):
    root = upload(bucket, ADAPTER)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", minio.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.access_key_id)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.secret_access_key)
    monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
    with local_copy(root, kind="adapter") as local:
        assert local.digest == get(root, s3=Connection(minio.endpoint)).digest == ADAPTER_DIGEST
