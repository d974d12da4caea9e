import json

import pytest

from tests.sidecar.chart import EVERYTHING, PLAIN, pod_of, render
from triton_lora.errors import Outage

ACCOUNTS = ("ServiceAccount", "hookServiceAccount")


def test_the_api_server_takes_the_chart_and_its_pods_under_restricted_pod_security(sandbox):
    kubectl = sandbox.kubectl
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    kubectl.apply(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "ml", "labels": labels}},
        *(render(PLAIN)[each] for each in ACCOUNTS),
    )

    def dry_run(*objects):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        flags = ("--dry-run=server", "--validate=strict", "--namespace=ml", "--output=name")
        return kubectl("create", *flags, "-f", "-", text=text).split()

    for values in (PLAIN | {"store": EVERYTHING["store"]}, EVERYTHING):
        objects = render(values)
        for each in ACCOUNTS:
            del objects[each]
        pod, hook = pod_of(objects), pod_of(objects, "hookJob")
        del pod["metadata"]["uid"], hook["metadata"]["uid"]
        assert len(dry_run(*objects.values(), pod, hook)) == len(objects) + 2
        containers = (*pod["spec"].get("initContainers", []), *pod["spec"]["containers"])
        assert all(each["securityContext"]["readOnlyRootFilesystem"] for each in containers)

    del containers[0]["securityContext"]
    with pytest.raises(Outage, match="violates PodSecurity"):
        dry_run(pod)

    objects = render(EVERYTHING | {"gateway": {"enabled": True}})
    pod = pod_of(objects, "gatewayDeployment")
    del pod["metadata"]["uid"]
    assert len(dry_run(pod, *(e for kind, e in objects.items() if "gateway" in kind))) == 7
