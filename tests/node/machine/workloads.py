"""What the suite expects in a cluster: the chart, a store, and the Triton of examples/."""

import yaml

from tests.node.machine import borrowed
from tests.node.machine.images import JOBS, OPERATOR, SERVERS, TAG
from tests.node.machine.requirements import ROOT
from triton_lora.sandbox import workloads

CHART = ROOT / "charts" / "triton-lora-operator"
CHART_NAMESPACE = "triton-lora"
CHART_VALUES = {
    "images": {
        "operator": {"repository": OPERATOR, "tag": TAG},
        "builder": {"repository": JOBS, "tag": TAG},
        "pullPolicy": "Never",
    },
    "defaultBackend": "onnxruntime",
    "extraEnv": [{"name": "AWS_EC2_METADATA_DISABLED", "value": "true"}],
}
REPLICAS = 3
# Twice the example's: the load on another pod has to fit into it, on a busy machine too.
_PRE_STOP_SECONDS = 20


def chart_namespace():
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"name": CHART_NAMESPACE, "labels": labels}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}


def minio(state):
    deployment, port = workloads.minio(state), state.ports["s3"]
    container = _borrowing(deployment, state)
    container["command"] = ["minio", "server", "--quiet", f"--address=:{port}", "/store"]
    container["readinessProbe"] = {"tcpSocket": {"port": port}, "periodSeconds": 1}
    container["volumeMounts"].append({"name": "store", "mountPath": "/store"})
    deployment["spec"]["template"]["spec"]["volumes"].append({"name": "store", "emptyDir": {}})
    spec = {"selector": {"app": "minio"}, "ports": [{"port": port}]}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "minio"}, "spec": spec}
    return workloads.store_secret(state), deployment, service


def triton(state):
    deployment, service = yaml.safe_load_all((ROOT / "examples" / "triton.yaml").read_text())
    deployment["spec"]["replicas"] = REPLICAS
    container = _borrowing(deployment, state)
    del container["resources"]
    store = workloads.STORE_URI.replace("s3://", f"s3://{state.url('s3')}/")
    container["command"] = [w.replace(workloads.STORE_URI, store) for w in container["command"]]
    container["readinessProbe"] |= {"periodSeconds": 1, "timeoutSeconds": 5}
    container["lifecycle"]["preStop"]["exec"]["command"] = ["sleep", str(_PRE_STOP_SECONDS)]
    return deployment, service


def _borrowing(deployment, state):
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    pod["volumes"], container["volumeMounts"] = borrowed.for_servers(state.toolchain)
    container |= {"image": f"{SERVERS}:{TAG}", "imagePullPolicy": "Never"}
    return container
