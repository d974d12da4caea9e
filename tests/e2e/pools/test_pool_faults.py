import socket

from tests.e2e.cluster import eventually, message, reason
from triton_lora.sandbox import workloads
from triton_lora.sandbox.session import holds


def fault(cluster, pool, expected):
    cluster.kubectl.apply(pool)
    target = f"tritonpool/{pool['metadata']['name']}"
    found = cluster.until(target, lambda each: reason(each) == expected)
    assert not holds(found, "Ready")
    return found


def test_the_wrong_control_mode_is_named(cluster):
    pool = cluster.start_triton("polling", replicas=1, control_mode="poll")
    found = fault(cluster, pool, "WrongControlMode")
    assert holds(found, "Stalled")
    assert "--model-control-mode=explicit" in message(found)
    assert found["status"]["replicas"][0]["pod"] in message(found)


def test_each_fault_of_the_store_and_the_selector_is_named_until_it_is_mended(cluster):
    pool = cluster.start_triton("shaky", replicas=1)

    def changed(**store):
        return pool | {"spec": pool["spec"] | {"store": pool["spec"]["store"] | store}}

    with socket.socket() as unused:
        unused.bind((cluster.state.host, 0))
        endpoint = "http://{}:{}".format(*unused.getsockname())
        assert endpoint in message(fault(cluster, changed(endpoint=endpoint), "StoreUnreachable"))
    found = fault(cluster, changed(uri="s3://no-such-bucket/x"), "StoreUnreachable")
    assert "NoSuchBucket" in message(found)

    keyed = changed(secretRef={"name": "keys"})
    assert "Secret keys" in message(fault(cluster, keyed, "CredentialsMissing"))
    keys = ("--from-literal=AWS_ACCESS_KEY_ID=nobody", "--from-literal=AWS_SECRET_ACCESS_KEY=hush")
    cluster.kubectl("create", "secret", "generic", "keys", *keys)
    found = fault(cluster, keyed, "StoreUnreachable")
    assert "check the credentials" in message(found)
    assert "hush" not in str(found)

    elsewhere = pool | {"spec": pool["spec"] | {"selector": {"matchLabels": {"app": "typo"}}}}
    assert "'app in (typo)' matches no pod" in message(fault(cluster, elsewhere, "NoReplicas"))

    cluster.kubectl.apply(pool)
    cluster.until("tritonpool/shaky", lambda each: holds(each, "Ready"))


def pool_on(cluster, name, app, uri, **store):
    pool = workloads.pool(cluster.state, name, uri)
    pool["spec"]["selector"]["matchLabels"]["app"] = app
    pool["spec"]["store"] |= store
    return pool


def test_an_older_pool_that_is_edited_to_overlap_takes_neither_pod_nor_store(cluster):
    fault(cluster, pool_on(cluster, "elder", "nothing", "s3://models/elder"), "NoReplicas")
    cluster.kubectl.apply(cluster.start_triton("holder", replicas=1))
    holder = cluster.until("tritonpool/holder", lambda each: holds(each, "Ready"))
    pod = holder["status"]["replicas"][0]["pod"]

    found = fault(cluster, pool_on(cluster, "elder", "holder", "s3://models/holder"), "PodTaken")
    assert holds(found, "Stalled")
    assert f"Pod {pod} belongs to the TritonPool holder" in message(found)
    assert "is the store of the TritonPool default/holder" in message(found)

    cluster.restart_operator()
    fault(cluster, pool_on(cluster, "elder", "holder", "s3://models/holder/in"), "PodTaken")
    assert cluster.kubectl.get("tritonpool/holder")["status"] == holder["status"]
    assert list(cluster.store.objects("holder/in/")) == []

    cluster.kubectl("delete", "tritonpool/holder")
    healed = cluster.until("tritonpool/elder", lambda each: holds(each, "Ready"))
    assert healed["status"]["pods"] == "1/1"


def test_a_store_is_taken_across_namespaces_and_names_of_its_server(cluster):
    def inside(*resources):
        return [e | {"metadata": e["metadata"] | {"namespace": "guest"}} for e in resources]

    def waits_for(target, check):
        return eventually(lambda: check(found := cluster.kubectl.get(target, "-n=guest")) and found)

    host, port = cluster.state.url("s3").rsplit(":", 1)
    pool = pool_on(cluster, "guest", "guest", "s3://models/triton/in", endpoint=f"{host}:0{port}")
    jobs = cluster.jobs_created()
    cluster.kubectl("create", "namespace", "guest")
    cluster.kubectl.apply(
        *inside(
            workloads.store_secret(cluster.state),
            pool,
            cluster.base(pool="guest"),
            cluster.adapter("guest", "s3://adapters/guest"),
        )
    )
    try:
        found = waits_for("tritonpool/guest", lambda each: holds(each, "Stalled"))
        assert reason(found) == "StoreTaken"
        adapter = waits_for("lora/guest", lambda each: holds(each, "Stalled"))
        assert "is the store of the TritonPool default/triton" in message(adapter)
        assert list(cluster.store.objects("triton/in/")) == []
        assert cluster.jobs_created() == jobs
        assert holds(cluster.kubectl.get("tritonpool/triton"), "Ready")
    finally:
        cluster.kubectl("delete", "triton-lora", "--all", "-n=guest", "--timeout=60s")


def test_the_same_address_on_another_server_is_no_conflict(cluster):
    with socket.socket() as unused:
        unused.bind((cluster.state.host, 0))
        address = "{}:{}".format(*unused.getsockname())
    server = workloads.minio(cluster.state)
    server["metadata"]["name"] = "second-minio"
    template = server["spec"]["template"]
    server["spec"]["selector"]["matchLabels"] = template["metadata"]["labels"] = {"app": "second"}
    folder = cluster.folder / "second-store"
    (folder / "models").mkdir(parents=True)
    template["spec"]["containers"][0]["command"][-2:] = [f"--address={address}", str(folder)]
    pool = pool_on(cluster, "twin", "nothing", workloads.STORE_URI, endpoint=f"http://{address}")

    cluster.kubectl.apply(server, pool)

    found = cluster.until("tritonpool/twin", lambda each: "store" in each["status"])
    assert not holds(found, "Stalled")
