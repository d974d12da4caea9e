"""With no static key, as on EKS: a signed token is traded for keys at MinIO's real STS.

STAND-IN: the issuer of the tokens, which in a cluster is the API server.
"""

import asyncio
import base64
import hashlib
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.numpy
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.security.minio import REGION, Minio
from tests.sidecar.pod import MODEL, Pod
from tests.sources.servers import Server
from triton_lora.api.pool import StoreSpec
from triton_lora.errors import Outage
from triton_lora.identity import jobs
from triton_lora.identity.manifests import Bundle
from triton_lora.store.credentials import connection_for
from triton_lora.store.model_store import ModelStore
from triton_lora.store.s3 import Bucket

AUDIENCE = "triton-lora-tests"


def encoded(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class Issuer(Server):
    def __init__(self):
        super().__init__()
        self._key = rsa.generate_private_key(65537, 2048)
        modulus = self._key.public_key().public_numbers().n.to_bytes(256)
        key = {"kty": "RSA", "alg": "RS256", "kid": "1", "e": "AQAB", "n": encoded(modulus)}
        settings = {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        self.routes["/keys"] = json.dumps({"keys": [key]}).encode()
        self.routes["/settings"] = json.dumps(settings).encode()

    def token(self, audience=AUDIENCE):
        claims = {"iss": self.url, "sub": "builder", "aud": audience, "exp": int(time.time()) + 900}
        parts = ({"alg": "RS256", "kid": "1"}, claims)
        signed = ".".join(encoded(json.dumps(each).encode()) for each in parts)
        signature = self._key.sign(signed.encode(), padding.PKCS1v15(), hashes.SHA256())
        return f"{signed}.{encoded(signature)}"


@pytest.fixture(scope="module")
def issuer():
    with Issuer() as server:
        yield server


@pytest.fixture(scope="module")
def admin(issuer, tmp_path_factory):
    trust = {
        "MINIO_IDENTITY_OPENID_CONFIG_URL": f"{issuer.url}/settings",
        "MINIO_IDENTITY_OPENID_CLIENT_ID": AUDIENCE,
        "MINIO_IDENTITY_OPENID_ROLE_POLICY": "readwrite",
    }
    with Minio(tmp_path_factory.mktemp("sts")).accepting("admin", "only-admin", **trust) as s3:
        Bucket("models", s3).create()
        yield s3


@pytest.fixture
def token_file(admin, issuer, tmp_path, monkeypatch):
    """The environment has what a cloud's webhook gives a pod, and nothing else of AWS."""
    for name in [each for each in os.environ if each.startswith("AWS_")]:
        monkeypatch.delenv(name)
    # MinIO names the role after its client.
    role = encoded(hashlib.sha1(AUDIENCE.encode()).digest())
    for name, value in {
        "AWS_ROLE_ARN": f"arn:minio:iam:::role/{role}",
        "AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token"),
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ENDPOINT_URL": admin.endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "token").write_text(issuer.token())
    return tmp_path / "token"


def test_the_operator_needs_no_keys_and_reads_a_renewed_token(admin, issuer, token_file):
    spec = StoreSpec(uri="s3://models/operator", endpoint=admin.endpoint)
    store = ModelStore(spec.uri, asyncio.run(connection_for(None, "default", spec)))

    token_file.write_text(wrong := issuer.token(audience="another"))
    with pytest.raises(Outage, match="AssumeRoleWithWebIdentity") as refused:
        store.check()
    assert wrong not in refused.value.message

    token_file.write_text(issuer.token())
    store.check()
    assert [*Bucket("models", admin).objects("operator/")]


def test_a_job_needs_no_keys_for_its_source_or_the_store(admin, token_file, tmp_path):
    bucket, weights = Bucket("models", admin), {"pooler.dense.weight": np.ones((2, 2), "float32")}
    bucket.write("base/config.json", b'{"model_type": "bert", "vocab_size": 2}')
    bucket.write("base/model.safetensors", safetensors.numpy.save(weights))
    store = StoreSpec(uri="s3://models/job", endpoint=admin.endpoint)
    step = jobs.SnapshotStep(fetch=jobs.Fetch(source={"uri": "s3://models/base"}, access={}))
    request = json.dumps(jobs.JobRequest(store=store, step=step).to_json())

    job = subprocess.run(
        [sys.executable, "-m", "triton_lora", "job", "--result-file", tmp_path / "result"],
        env=os.environ | {jobs.REQUEST_VARIABLE: request, jobs.NAME_VARIABLE: "snapshot"},
        capture_output=True,
        text=True,
    )

    assert job.returncode == 0, job.stderr
    digest = json.loads((tmp_path / "result").read_text())["digest"]
    assert ModelStore(store.uri, admin).find("bases", digest, Bundle)
    assert token_file.read_text() not in job.stdout + job.stderr


def test_the_sidecar_needs_no_keys(admin, token_file, tmp_path):
    (tmp_path / "pod").mkdir()
    pod = Pod(admin, tmp_path / "pod")
    folder, _ = pod.stored({"weights": b"abc"})

    pod.run(lambda sidecar: sidecar.pull(MODEL, folder), store_keys=None)

    assert (pod.repository / MODEL / "1/weights").read_bytes() == b"abc"
