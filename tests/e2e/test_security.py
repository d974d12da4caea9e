"""The claims of docs/guides/security.md that need the API server and the running operator."""

import json
import os
import pickle
import secrets
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import yaml

from tests.charts.render import of_kind, render
from tests.controller.test_job_manifest import manifests
from tests.e2e.cluster import eventually, message, reason
from tests.plugin import commands
from tests.security.minio import Minio
from tests.sources.samples import zipped
from tests.sources.servers import Reply, Server, redirect
from triton_lora.errors import Outage
from triton_lora.sandbox import workloads
from triton_lora.sandbox.session import has_settled, holds
from triton_lora.store.s3 import Bucket

EXAMPLES = Path(__file__).parents[2] / "examples"
ROLE = EXAMPLES / "author.yaml"


@pytest.fixture(scope="module")
def author(sandbox):
    """kubectl, as a user who has the example's role and no other."""
    sandbox.kubectl("apply", "-f", str(ROLE))
    kubectl = partial(sandbox.kubectl, "--as=alex", "--as-group=support-team")
    eventually(lambda: "loraadapters" in kubectl("auth", "can-i", "--list"))
    yield kubectl
    sandbox.kubectl("delete", "-f", str(ROLE))


def listing(*objects):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})


def secret(name, **values):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}


def pod_of(workload):
    spec = workload["spec"]["template"]["spec"] | {"serviceAccountName": "any"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "x-"}, "spec": spec}


def test_every_pod_is_restricted_with_a_read_only_root_and_no_job_gets_a_token(sandbox):
    kubectl = sandbox.kubectl
    sandbox.until("basemodel/bert", lambda base: reason(base) == "Stored")
    kubectl("create", "namespace", "locked")
    kubectl("label", "namespace/locked", "pod-security.kubernetes.io/enforce=restricted")
    kubectl("create", "serviceaccount", "any", "--namespace=locked")
    jobs = [kubectl.get("jobs")["items"][0], *manifests(cacheVolume={"claimName": "cache"})]
    admit = partial(kubectl, "create", "--dry-run=server", "--namespace=locked", "-f-")

    def admitted(workloads):
        text = listing(*map(pod_of, workloads))
        lines = admit("--output=jsonpath={.spec}{'\\n'}", text=text).splitlines()
        return [json.loads(line) for line in lines]

    triton = next(yaml.safe_load_all((EXAMPLES / "triton.yaml").read_text()))
    tokenless = admitted([*jobs, triton])
    operator_and_hook = admitted(of_kind(render(), "Deployment", "Job"))

    assert (len(tokenless), len(operator_and_hook)) == (5, 2)
    for pod in (*tokenless, *operator_and_hook):
        assert all(each["securityContext"]["readOnlyRootFilesystem"] for each in pod["containers"])
        # Admission has added the token's volume by now.
        assert ("serviceAccountToken" in json.dumps(pod)) == (pod in operator_and_hook)
    with pytest.raises(Outage, match="violates PodSecurity"):
        admit(text=listing(pod_of(kubectl.get("deployment/minio"))))


def test_an_author_can_name_no_secret_image_or_pod(cluster, author):
    create = partial(author, "create", "--dry-run=server", "-f-")
    source = {"uri": "s3://adapters/x", "secretRef": {"name": "store"}, "endpoint": "http://x"}
    smuggling = cluster.adapter("support", "", source=source, build={"podTemplate": {}})

    kept = json.loads(create("--validate=ignore", "-ojson", text=json.dumps(smuggling)))["spec"]
    assert kept["source"] == {"uri": "s3://adapters/x"}
    assert "build" not in kept

    pod = pod_of(cluster.kubectl.get("deployment/minio"))
    with pytest.raises(Outage) as refused:
        create(text=listing(cluster.base("mine"), workloads.pool(cluster.state, "mine"), pod))
    assert refused.value.message.count('User "alex" cannot create') == 3
    with pytest.raises(Outage, match="cannot get resource"):
        author("get", "secret/store")


def test_an_author_cannot_take_another_adapters_name(cluster, author):
    # With no base they start no Job.
    theirs, own = (cluster.adapter(n, "s3://adapters/x", base="none") for n in ("legal", "support"))
    cluster.kubectl.apply(theirs)
    author("create", "-f-", text=json.dumps(own))
    names = ("legal", "legal--0123456789ab", "triton-lora-ready")
    claims = listing(*(cluster.adapter(name, "s3://adapters/mine") for name in names))

    with pytest.raises(Outage) as refused:
        author("create", "-f-", text=claims)
    assert "already exists" in refused.value.message
    assert refused.value.message.count("an adapter's name has") == 2

    change = ("--type=merge", '--patch={"spec": {"scale": 2}}')
    author("patch", "lora/support", *change)
    for command in (
        ("patch", "lora/legal", *change),
        ("delete", "lora/legal"),
        ("patch", "lora/support", "--subresource=status", *change),
    ):
        with pytest.raises(Outage, match="Forbidden"):
            author(*command)


class MakesAFolder:
    """A pickle of this runs code when it is loaded in the usual way."""

    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.mkdir, (self._path,)


def stalls(cluster, author, base, uri, **spec):
    author("apply", "-f-", text=json.dumps(cluster.adapter("support", uri, base=base, **spec)))
    return reason(cluster.until("lora/support", has_settled), "Stalled")


def files_of(version):
    return {path.name: path.read_bytes() for path in version.folder.iterdir()}


def what_is_said(cluster, base, store):
    """Every log, Event and condition. Nothing in them needs to repeat a spec."""
    kubectl, jobs = cluster.kubectl, f"--selector=triton-lora.dev/base-model={base}"
    return "\n".join(
        (
            kubectl("logs", "--selector=app.kubernetes.io/name=triton-lora-operator", "--tail=-1"),
            kubectl("logs", jobs, "--tail=-1"),
            kubectl("get", "pods", jobs, "--output=jsonpath={..status}"),
            kubectl("get", "events", "--output=json"),
            kubectl("get", "triton-lora", "--output=jsonpath={..conditions}"),
            *(store.read(each.key).decode() for each in store.objects("") if "/logs/" in each.key),
        )
    )


@pytest.mark.slow
def test_an_authors_files_and_addresses_run_no_code_and_stay_in_the_prefixes(
    cluster, author, tmp_path
):
    files, signature = files_of(cluster.train()), secrets.token_hex()
    code = {
        "adapter_config.json": files["adapter_config.json"],
        "adapter_model.bin": pickle.dumps(MakesAFolder(tmp_path / "ran"), protocol=2),
    }
    with Server(cluster.folder / "trusted.pem") as site:
        ours, private = f"{site.url}/ours", f"{site.url}/private/file"
        site.routes["/ours/good"], site.routes["/ours/code"] = zipped(files), zipped(code)
        site.routes["/ours/away"] = redirect(f"{private}?signature={signature}")
        cluster.kubectl.apply(cluster.base("fenced", allowedSources=[{"prefix": ours}]))
        attempt = partial(stalls, cluster, author, "fenced")

        assert attempt(f"{ours}/code?signature={signature}") == "CorruptAdapter"
        assert attempt(f"{ours}/../private/file?signature={signature}") == "InvalidSource"
        assert attempt(ours.replace("//", f"//alex:{signature}@")) == "InvalidSource"
        for outside in (private, f"{ours}/away?signature={signature}"):
            assert attempt(outside) == "SourceNotAllowed"
            assert attempt(f"{ours}/good", samples={"uri": outside}) == "SourceNotAllowed"

    assert not (tmp_path / "ran").exists()
    assert {each.path for each in site.requests} == {"/ours/code", "/ours/good", "/ours/away"}
    said = what_is_said(cluster, "fenced", cluster.store)
    assert f"redirects to {private}" in said
    assert signature not in said


@pytest.mark.release
def test_a_presigned_address_is_served_and_undone_after_it_has_expired(cluster):
    first, second, signature = cluster.train(), cluster.train(), secrets.token_hex()
    archives = {f"v={e.name}&signature={signature}": zipped(files_of(e)) for e in (first, second)}
    run = partial(commands.run, "--kubeconfig", cluster.state.kubeconfig)
    with Server(cluster.folder / "trusted.pem") as site:
        site.routes["/lora"] = lambda request: archives[request.query]
        cluster.kubectl.apply(cluster.base("signed", allowedSources=[{"prefix": site.url}]))
        for query in archives:
            cluster.serve("support", f"{site.url}/lora?{query}", base="signed")
    assert cluster.answers_as("support", second)

    undone = run("undo", "support")
    watched = run("status", "support", "--watch", "--timeout=3m")

    assert (undone.code, watched.code) == (0, 0), undone.err + watched.out
    assert cluster.answers_as("support", first)
    status = json.dumps(cluster.kubectl.get("lora/support")["status"])
    said = what_is_said(cluster, "signed", cluster.store)
    assert f"{site.url}/lora?hidden-" in status
    assert signature not in status + said + undone.out + undone.err + watched.out


@pytest.mark.slow
def test_rotated_credentials_are_picked_up_and_none_is_ever_shown(cluster, author, tmp_path):
    old_key, new_key, old_token, new_token, wrong_key = hidden = [
        secrets.token_hex(16) for _ in range(5)
    ]
    minio, archive = Minio(tmp_path), zipped(files_of(cluster.train()))

    def keys(name, key):
        return secret(name, AWS_ACCESS_KEY_ID="rotating", AWS_SECRET_ACCESS_KEY=key)

    def pool_says(expected):
        return cluster.until("tritonpool/vault", lambda pool: reason(pool) == expected)

    # It selects no pod, so that an adapter gets as far as the store and no further.
    pool = workloads.pool(cluster.state, "vault", "s3://vault/store")
    pool["spec"]["store"] |= {"endpoint": minio.url, "secretRef": {"name": "vault"}}
    with Server(cluster.folder / "trusted.pem") as site, ExitStack() as server:
        site.routes["/lora"] = lambda request: (
            archive
            if request.authorization == f"Bearer {new_token}"
            else Reply(f"{request.authorization} has expired".encode(), status=401)
        )
        Bucket("vault", server.enter_context(minio.accepting("rotating", old_key))).create()
        cluster.kubectl.apply(keys("vault", old_key), pool)
        pool_says("NoReplicas")

        cluster.kubectl.apply(keys("vault", new_key))
        assert "check the credentials" in message(pool_says("StoreUnreachable"))
        server.close()
        store = Bucket("vault", server.enter_context(minio.accepting("rotating", new_key)))
        pool_says("NoReplicas")

        source = {
            "uri": cluster.base_uri,
            "endpoint": cluster.state.url("s3"),
            "secretRef": {"name": "store"},
        }
        allowed = [
            {"prefix": site.url, "secretRef": {"name": "site"}},
            {"prefix": "s3://vault/adapters", "secretRef": {"name": "wrong"}},
        ]
        base = cluster.base("keyed", pool="vault", source=source, allowedSources=allowed)
        cluster.kubectl.apply(secret("site", token=old_token), keys("wrong", wrong_key), base)
        for uri in ("s3://vault/adapters/x", f"{site.url}/lora"):
            assert stalls(cluster, author, "keyed", uri) == "SourceDenied"

        cluster.kubectl.apply(secret("site", token=new_token))
        cluster.retry("lora/support")
        inspected = cluster.until("lora/support", lambda each: "candidate" in each["status"])
        assert not holds(inspected, "Stalled")

        said = what_is_said(cluster, "keyed", store)
        objects = cluster.kubectl("get", "triton-lora,jobs,pods", "--output=json")
        cluster.kubectl("delete", "lora/support", "tritonpool/vault", "secret/site")

    assert "SignatureDoesNotMatch" in said
    assert "TRITON_LORA_REQUEST" in objects
    assert [each for each in (*hidden, cluster.state.s3_secret) if each in said + objects] == []
