"""Every scheme brings what was trained beside an adapter, and gives it the same digest."""

from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import save

from tests.sources.samples import (
    CLUTTER,
    as_json,
    fails,
    prefixes,
    read,
    tarred,
    under,
    write,
    zipped,
)
from tests.sources.servers import minio_server
from tests.sources.test_hub import NEW, HubStandIn, no_login_and_no_telemetry  # noqa: F401
from tests.sources.test_s3 import upload
from triton_lora.sources import local_copy
from triton_lora.store.objects import AccessDenied
from triton_lora.store.s3 import Bucket

PEFT, LAYER = "adapter_model.safetensors", "model.layers.0.self_attn.q_proj"


def weights(*names):
    return save({name: np.ones((2, 4), np.float32) for name in names})


LORA = {
    "adapter_config.json": b"{}",
    PEFT: weights(f"{LAYER}.lora_A.weight", f"{LAYER}.lora_B.weight"),
}
TRAINED = LORA | {
    "trainable_params.bin": weights("model.norm.weight"),
    "value_head.safetensors": weights("v_head.summary.weight"),
    "config.json": as_json({"rope_scaling": {"type": "linear", "factor": 4}}),
    "modules.json": as_json([{"path": ""}, {"path": "1_Dense"}]),
    "1_Dense/config.json": b"{}",
    "1_Dense/model.safetensors": weights("linear.weight"),
}
NEVER_READ = CLUTTER | {
    "model-00001-of-00002.safetensors": b"a shard of the merged model",
    "checkpoint-5/trainable_params.bin": weights("model.norm.weight"),
}
HARMLESS = NEVER_READ | {
    "best.safetensors": LORA[PEFT],
    "merged/model.safetensors": weights(f"{LAYER}.weight", "lm_head.weight"),
    "samples.safetensors": weights("input_ids", "logits"),
}
FOLDER = under("v1", TRAINED | HARMLESS)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with minio_server(tmp_path_factory.mktemp("minio")) as connection:
        bucket = Bucket("adapters", connection)
        bucket.create()
        yield upload(bucket, FOLDER), connection


@pytest.fixture
def assert_trained(tmp_path):
    def check(fetched):
        assert read(fetched.path) == TRAINED
        with local_copy(str(write(tmp_path / "local", FOLDER) / "v1"), kind="adapter") as local:
            assert fetched.digest == local.digest

    return check


@pytest.mark.parametrize("path", ["v1", f"v1/{PEFT}"])
def test_a_bucket(get, bucket, assert_trained, path):
    root, connection = bucket
    assert_trained(get(f"{root}/{path}", s3=connection))


def test_a_bucket_that_may_not_be_listed(get, bucket, assert_trained, monkeypatch):
    root, connection = bucket
    monkeypatch.setattr(Bucket, "objects", Mock(side_effect=AccessDenied("Denied", "No listing.")))
    assert_trained(get(f"{root}/v1/{PEFT}", s3=connection))


@pytest.mark.parametrize("path", ["v1", f"v1/{PEFT}"])
def test_the_hub(get, assert_trained, path):
    with HubStandIn() as hub:
        hub.commits[NEW] = FOLDER
        assert_trained(get(f"hf://acme/lora/{path}", endpoint=hub.url))
    assert not [each for each in hub.requests if each.path.endswith(tuple(NEVER_READ))]


@pytest.mark.parametrize("path", ["v1.zip", f"v1/{PEFT}"])
def test_a_site(get, site, assert_trained, path):
    site.routes |= under("", FOLDER | {"v1.zip": zipped(FOLDER)})
    assert_trained(get(f"{site.url}/{path}"))


def test_a_site_gives_the_labels_and_the_tokenizer_as_a_folder_does(get, site):
    files = LORA | {"config.json": b'{"id2label": {"0": "spam"}}', "tokenizer.json": b"{}"}
    site.routes |= under("", files)
    assert read(get(f"{site.url}/{PEFT}").path) == files


def test_nothing_outside_the_allowed_prefixes_is_brought(get, bucket):
    uri = f"{bucket[0]}/v1/{PEFT}"
    assert list(read(get(uri, s3=bucket[1], allowed=prefixes(uri)).path)) == [PEFT]


@pytest.mark.parametrize(
    "name", ["n" * 300 + ".bin", "two\nlines.bin", "adapter_config.json/a.bin"]
)
def test_a_side_file_whose_name_no_disk_or_digest_takes_is_refused(get, tmp_path, name):
    write(tmp_path, {"a.tar.gz": tarred(LORA | {name: weights("model.norm.weight")})})
    with fails("CorruptSource", "rename it"):
        get(tmp_path / "a.tar.gz")
