import numpy as np
import pytest

from tests.builder.tiny_models import TINY_MODELS
from tests.e2e.cluster import message, reason
from tests.sources.samples import zipped
from tests.sources.servers import Server
from tests.sources.test_hub import NEW, HubStandIn
from tests.sources.test_oci import BASIC, RegistryStandIn
from triton_lora.sandbox.session import has_settled, holds
from triton_lora.sources import local_copy


@pytest.mark.release
@pytest.mark.timeout(1500)
def test_every_task_goes_from_manifest_to_served(cluster, tmp_path):
    samples = {}
    for name, model in TINY_MODELS.items():
        # As a subfolder beside other components, the way that a pipeline holds it.
        base, adapter = tmp_path / name / "pipeline" / "part", tmp_path / name / "adapter"
        samples[name] = model.write(base, adapter)
        uri = cluster.upload(tmp_path / name, f"tasks/{name}")
        cluster.kubectl.apply(
            cluster.base(name, source={"uri": f"{uri}/pipeline/part"}, task=model.task),
            cluster.adapter(name, f"{uri}/adapter", base=name),
        )
    for name, sample in samples.items():
        adapter = next(filter(has_settled, cluster.watch(f"lora/{name}", 1200)))
        assert holds(adapter, "Ready"), message(adapter)
        for answer in cluster.answers(name, sample.inputs):
            for output, expected in sample.outputs.items():
                np.testing.assert_allclose(answer[output], expected, atol=2e-4, err_msg=name)


@pytest.mark.release
def test_a_volume_is_read_once_an_admin_allows_it_and_a_digest_is_held_to(cluster):
    version = cluster.train()
    cluster.claim("loras", cluster.folder)
    cluster.kubectl.apply(cluster.base("open", allowedSources=[{"prefix": "pvc://loras"}]))
    uri = f"pvc://loras/{version.name}"

    wrong = cluster.settle(
        "mounted", uri, base="open", source={"uri": uri, "digest": "sha256:" + "0" * 64}
    )
    assert reason(wrong, "Stalled") == "DigestMismatch"
    with local_copy(str(version.folder), kind="adapter") as files:
        cluster.serve("mounted", uri, base="open", source={"uri": uri, "digest": files.digest})
    assert cluster.answers_as("mounted", version)


@pytest.mark.release
def test_each_remote_source_is_read_with_the_secret_of_its_prefix(cluster):
    version, certificate = cluster.train(), cluster.folder / "trusted.pem"
    files = {path.name: path.read_bytes() for path in version.folder.iterdir()}
    secrets = {
        "hub": {"HF_TOKEN": "hub-token\n"},
        "site": {"token": "site-token"},
        "registry": {"username": "me", "password": "pw"},
    }
    for name, values in secrets.items():
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
        cluster.kubectl.apply(secret | {"stringData": values})

    with HubStandIn() as hub, Server(certificate) as site, RegistryStandIn(certificate) as registry:
        hub.token, hub.commits[NEW] = "hub-token", files
        site.routes["/lora.zip"] = zipped(files)
        registry.challenge, registry.accepted = 'Basic realm="tests"', BASIC
        registry.push_files(files)
        uris = {"hub": "hf://acme/lora", "site": f"{site.url}/lora.zip", "registry": registry.uri}
        allowed = [{"prefix": uri, "secretRef": {"name": name}} for name, uri in uris.items()]
        allowed[0]["endpoint"] = hub.url
        cluster.kubectl.apply(cluster.base("remote", allowedSources=allowed))
        statuses = [cluster.serve("far", uri, base="remote")["status"] for uri in uris.values()]

    assert {request.authorization for request in site.requests} == {"Bearer site-token"}
    assert statuses[0]["history"][0]["resolved"] == f"hf://acme/lora@{NEW}"
    assert len({status["serving"] for status in statuses}) == 1
    assert cluster.answers_as("far", version)


@pytest.mark.release
def test_a_followed_prefix_rolls_out_its_new_bytes(cluster):
    old, new = cluster.train(), cluster.train()
    first = cluster.serve("follower", old.uri, source={"uri": old.uri, "interval": "10s"})
    with cluster.traffic("follower", old, new) as traffic:
        cluster.upload(new.folder, old.name)
        cluster.until(
            "lora/follower", lambda each: each["status"]["serving"] != first["status"]["serving"]
        )
        assert traffic.await_only(new.name)
    assert traffic.failures == []
