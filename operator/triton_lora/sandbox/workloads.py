"""What runs in a new sandbox: MinIO, two Triton replicas and their TritonPool."""

from triton_lora.api.model import API_VERSION, Json
from triton_lora.artifacts.names import MARKER
from triton_lora.sandbox.state import REGION, TRITON_PORTS, SandboxState

STORE_URI = "s3://models/triton"
BUCKETS = ("models", "adapters")
SECRET = "store"
POOL = "triton"
TRITON_IMAGE = "sandbox/tritonserver:24.10"


def store_secret(state: SandboxState) -> Json:
    keys = {
        "AWS_ACCESS_KEY_ID": state.s3.access_key_id,
        "AWS_SECRET_ACCESS_KEY": state.s3.secret_access_key,
    }
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": SECRET}, "stringData": keys}


def minio(state: SandboxState) -> Json:
    """A Deployment, so that scaling it to zero shows what an outage of the store does."""
    address = state.url("s3").removeprefix("http://")
    variables = {
        "MINIO_ROOT_USER": "$(AWS_ACCESS_KEY_ID)",
        "MINIO_ROOT_PASSWORD": "$(AWS_SECRET_ACCESS_KEY)",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = ["minio", "server", "--quiet", f"--address={address}", f"{state.data}/store"]
    return _deployment("minio", 1, "minio/minio", command, variables, {})


def triton(
    state: SandboxState,
    name: str = POOL,
    replicas: int = 2,
    store: str = STORE_URI,
    control_mode: str = "explicit",
    image: str = TRITON_IMAGE,
    gpu: str | None = None,
) -> Json:
    command = [
        "tritonserver",
        f"--model-repository=s3://{state.url('s3')}/{store.removeprefix('s3://')}",
        f"--model-control-mode={control_mode}",
        "--strict-readiness=false",
        "--disable-auto-complete-config",
        "--exit-on-error=false",
        "--exit-timeout-secs=5",
    ]
    names = ("http", "grpc", "metrics")
    container = {
        "ports": [
            {"name": n, "containerPort": p} for n, p in zip(names, TRITON_PORTS, strict=True)
        ],
        "readinessProbe": {
            "httpGet": {"path": f"/v2/models/{MARKER}/ready", "port": "http"},
            "periodSeconds": 1,
            "timeoutSeconds": 5,
        },
    }
    variables = {"AWS_DEFAULT_REGION": REGION}
    deployment = _deployment(name, replicas, image, command, variables, container)
    if gpu:
        # The pool's label stays, so that Deployments on several types make one pool.
        deployment["metadata"]["name"] += f"-{gpu.lower()}"
        deployment["spec"]["selector"]["matchLabels"]["gpu"] = gpu
        deployment["spec"]["template"]["spec"] |= {
            "nodeSelector": {"nvidia.com/gpu.product": gpu},
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        }
    return deployment


def pool(state: SandboxState, name: str = POOL, store: str = STORE_URI) -> Json:
    return {
        "apiVersion": API_VERSION,
        "kind": "TritonPool",
        "metadata": {"name": name},
        "spec": {
            "selector": {"matchLabels": {"app": name}},
            "store": {
                "uri": store,
                "endpoint": state.url("s3"),
                "region": REGION,
                "secretRef": {"name": SECRET},
            },
        },
    }


def _deployment(
    name: str, replicas: int, image: str, command: list[str], variables: dict[str, str], more: Json
) -> Json:
    labels = {"app": name}
    container = {
        "name": name,
        "image": image,
        "command": command,
        "envFrom": [{"secretRef": {"name": SECRET}}],
        "env": [{"name": key, "value": value} for key, value in variables.items()],
        **more,
    }
    pod = {"automountServiceAccountToken": False, "containers": [container]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }
