"""The store's client on real MinIO, behind a stand-in that adds the ways of AWS and Google."""

import json
import os
import threading
import time
from dataclasses import replace
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.sources.servers import minio_server
from triton_lora.errors import StoreError
from triton_lora.sources.digest import file_sha256
from triton_lora.store.s3 import Bucket

MIB = 2**20
HANG_UP = (0, "")


class Front(BaseHTTPRequestHandler):
    """The server's `rule` may change a request, or give the status and code that refuse it."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if (refusal := self.server.rule(self)) == HANG_UP:
            self.close_connection = True
        elif refusal:
            error = f"<Error><Code>{refusal[1]}</Code></Error>".encode()
            self.reply(refusal[0], {"Content-Length": len(error)}, error)
        else:
            minio = HTTPConnection(self.server.minio)
            minio.request(self.command, self.path, body, dict(self.headers))
            answer = minio.getresponse()
            headers, data = dict(answer.headers), answer.read()
            minio.close()
            headers.pop("Transfer-Encoding", None)
            self.reply(answer.status, {"Content-Length": len(data)} | headers, data)

    do_GET = do_HEAD = do_POST = do_DELETE = do_PUT

    def reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with minio_server(tmp_path_factory.mktemp("minio")) as connection:
        Bucket("models", connection).create()
        yield connection


@pytest.fixture
def cloud(minio, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), Front) as server:
        server.minio, server.rule = minio.endpoint.removeprefix("http://"), lambda _: None
        server.connection = replace(minio, endpoint=f"http://127.0.0.1:{server.server_port}")
        server.bucket = Bucket("models", server.connection)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Large enough to go in parts."""
    path = tmp_path_factory.mktemp("large") / "file"
    path.write_bytes(os.urandom(MIB) * 65)
    return path


def refusing(times, refusal, part=""):
    left = iter([refusal] * times)
    return lambda r: next(left, None) if r.command == "PUT" and part in r.path else None


def test_a_conditional_write_that_meets_another_is_tried_again(cloud):
    cloud.rule = refusing(2, (409, "ConditionalRequestConflict"))
    assert cloud.bucket.write_once("raced", b"ours")
    assert cloud.bucket.read("raced") == b"ours"


def test_a_part_outlasts_a_busy_server(cloud, large):
    cloud.rule = refusing(4, (503, "SlowDown"), "partNumber=3")
    cloud.bucket.upload(large, "busy")
    assert cloud.bucket.stat("busy").size == 65 * MIB


def test_a_server_that_stays_busy_is_an_outage(cloud):
    cloud.rule = refusing(5, (503, "SlowDown"))
    with pytest.raises(StoreError, match="SlowDown"):
        cloud.bucket.write("never", b"")


def test_a_job_outlasts_broken_connections(cloud, tmp_path, monkeypatch):
    from triton_lora.builder.jobs import run, steps
    from triton_lora.identity import jobs

    def step(_, context):
        cloud.rule = refusing(8, HANG_UP, "built")
        context.store.bucket.write("built", b"engine")
        return jobs.JobResult()

    store = {"uri": "s3://models/triton", "endpoint": cloud.connection.endpoint}
    snapshot = {"name": "snapshot", "fetch": {"source": {"uri": "pvc://a"}, "access": {}}}
    request = {"format": 1, "store": store, "step": snapshot}
    monkeypatch.setenv(jobs.REQUEST_VARIABLE, json.dumps(request))
    monkeypatch.setenv(jobs.NAME_VARIABLE, "job")
    monkeypatch.setattr(run, "store_connection", lambda _: cloud.connection)
    monkeypatch.setattr(steps, "snapshot", step)
    assert run.run_job(tmp_path / "result") == 0
    assert cloud.bucket.read("built") == b"engine"


def test_every_write_has_the_checksum_that_object_lock_demands(cloud, large):
    """MinIO refuses one that is wrong, and the stand-in one that is missing."""

    def rule(request):
        is_bare = request.command == "PUT" and "Content-MD5" not in request.headers
        return (400, "InvalidRequest") if is_bare else None

    cloud.rule = rule
    cloud.bucket.write("locked/empty", b"")
    cloud.bucket.write_once("locked/record", b"{}")
    cloud.bucket.upload(large, "locked/parts")
    cloud.bucket.upload(__file__, "locked/whole")
    assert len(list(cloud.bucket.objects("locked/"))) == 4


@pytest.mark.parametrize("refusal", [(400, "InvalidArgument"), (501, "NotImplemented")])
def test_a_server_that_copies_no_parts_copies_whole_files(cloud, large, refusal):
    cloud.bucket.upload(large, "original")
    cloud.rule = refusing(100, refusal, "partNumber")
    copy = f"copy {refusal[0]}+"
    cloud.bucket.copy("original", copy)
    assert cloud.bucket.sha256(copy) == file_sha256(large)
    assert cloud.bucket.open_uploads("copy") == []


def test_a_record_stands_on_a_server_that_ignores_the_condition(cloud):
    def ignore(params, **_):
        params.pop("IfNoneMatch")

    # Before it is signed, since MinIO would refuse a request that lost a header on the way.
    cloud.bucket._s3.meta.events.register("before-parameter-build.s3.PutObject", ignore)
    assert [cloud.bucket.write_once("once", data) for data in (b"1", b"2")] == [True, False]
    assert cloud.bucket.read("once") == b"1"
