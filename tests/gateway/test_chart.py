"""The gateway and vLLM in the pool's chart."""

import pytest
from typer.main import get_command

from tests.sidecar.chart import EVERYTHING, PLAIN, Refused, pod_of, render
from triton_lora.cli.main import app

ON = {"gateway": {"enabled": True}}


def test_the_gateway_is_no_replica_and_has_nothing_with_which_to_load_a_model():
    objects = render(EVERYTHING | ON)
    pod = pod_of(objects, "gatewayDeployment")

    labels = pod["metadata"]["labels"]
    assert not objects["TritonPool"]["spec"]["selector"]["matchLabels"].items() <= labels.items()
    secrets = {e["secret"]["secretName"] for e in pod["spec"]["volumes"] if "secret" in e}
    assert secrets == {"triton-gateway", "store", "server", "client"}
    assert "api-key" not in str(pod["spec"]["containers"][0]["env"])
    assert {"nodeSelector", "tolerations"}.isdisjoint(pod["spec"])
    assert [each["verbs"] for each in objects["gatewayRole"]["rules"]] == [
        ["list", "watch"],
        ["get"],
    ]
    admitted = {"from": [{"podSelector": {"matchLabels": labels}}], "ports": [{"port": 8001}]}
    assert admitted in objects["NetworkPolicy"]["spec"]["ingress"]
    assert "triton-gateway/key" in pod_of(objects, "hookJob")["spec"]["containers"][0]["args"]


def test_the_command_takes_the_charts_flags():
    (container,) = pod_of(render(EVERYTHING | ON), "gatewayDeployment")["spec"]["containers"]

    given = get_command(app).commands["gateway"].make_context("gateway", container["args"]).params

    assert (given["pool"], given["namespace"], given["max_body_bytes"]) == ("triton", "ml", 2**21)
    assert given["tls_server_name"] == "triton.ml.svc"


def test_turning_the_gateway_on_restarts_no_triton():
    assert render(EVERYTHING | ON)["Deployment"] == render(EVERYTHING)["Deployment"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"restrictedApi": {"apis": ["model-repository", "inference"]}}, "take inference out"),
        ({"serviceAccount": {"create": False}}, "other than default"),
    ],
)
def test_a_gateway_that_could_not_work_safely_is_refused(values, words):
    with pytest.raises(Refused, match=words):
        render(PLAIN | ON | values)


def test_vllm_gets_the_sidecar_and_the_routers_threads():
    pod = pod_of(render(PLAIN | {"vllm": {"enabled": True}, "sidecar": {"enabled": False}}))

    flags = pod["spec"]["containers"][0]["args"]
    assert [each["name"] for each in pod["spec"]["initContainers"]] == ["sidecar"]
    assert "--http-thread-count=32" in flags
    assert not any("cuda-memory-pool" in each for each in flags)
