import socket

from tests.e2e.cluster import message, reason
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
