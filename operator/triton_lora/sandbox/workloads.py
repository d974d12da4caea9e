"""What runs in a new sandbox: MinIO, two Triton replicas, their TritonPool and its gateway."""

from triton_lora.api.model import API_VERSION, GROUP, Json
from triton_lora.identity.names import READINESS_MODEL
from triton_lora.record.format import FALLBACK_CONFIG_MAP
from triton_lora.sandbox.state import REGION, TRITON_PORTS, SandboxState
from triton_lora.sidecar.protocol import HEALTH, TOKEN_KEY

STORE_URI = "s3://models/triton"
BUCKETS = ("models", "adapters")
SECRET = "store"
SIDECAR_SECRET = "sidecar"
KEY_SECRET = "api-key"
KEY_HEADER = "admin-key"
POOL = "triton"
GATEWAY = "triton-gateway"
TRITON_IMAGE = "sandbox/tritonserver:24.10"
VLLM_IMAGE = "sandbox/tritonserver-vllm:cpu"
_REPOSITORY = "/models"
_RBAC = "rbac.authorization.k8s.io"
_SIDECAR_PORT = 8003
_RESTRICTION = f"model-repository,logging,trace,shared-memory:{KEY_HEADER}=$(TRITON_API_KEY)"


def store_secret(state: SandboxState) -> Json:
    keys = {
        "AWS_ACCESS_KEY_ID": state.s3.access_key_id,
        "AWS_SECRET_ACCESS_KEY": state.s3.secret_access_key,
    }
    return _secret(SECRET, keys)


def _secret(name: str, values: Json) -> Json:
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}


def default_pool(state: SandboxState) -> list[Json]:
    """Returns the pool `triton`. As in the chart, it has the sidecar and the restricted API."""
    return [
        _secret(SIDECAR_SECRET, {TOKEN_KEY: state.secret_for("sidecar")}),
        _secret(KEY_SECRET, {"key": state.api_key}),
        triton(
            state, image=VLLM_IMAGE if state.vllm else TRITON_IMAGE, sidecar=True, restricted=True
        ),
        pool(state, sidecar=True, restricted=True),
    ]


def gateway(state: SandboxState) -> list[Json]:
    """Returns the gateway of the pool `triton`, at an address that outlasts its pod."""
    port, metadata = state.ports["gateway"], {"name": GATEWAY}
    command = [
        *("triton-lora", "gateway", f"--pool={POOL}", "--namespace=default"),
        *(f"--store={STORE_URI}", f"--endpoint={state.url('s3')}", f"--region={REGION}"),
        *(f"--store-keys=/secrets/{SECRET}", f"--api-keys=/secrets/{GATEWAY}"),
        *(f"--address={state.host}", f"--port={port}"),
    ]
    probe = {"httpGet": {"host": state.host, "path": "/healthz", "port": port}, "periodSeconds": 1}
    mounts = [{"name": each, "mountPath": f"/secrets/{each}"} for each in (SECRET, GATEWAY)]
    more = {"readinessProbe": probe, "volumeMounts": mounts, "envFrom": []}
    deployment = _deployment(GATEWAY, 1, "sandbox/triton-lora-operator", command, {}, more)
    deployment["spec"]["strategy"] = {"type": "Recreate"}
    deployment["spec"]["template"]["spec"] |= {
        "serviceAccountName": GATEWAY,
        "automountServiceAccountToken": True,
        "volumes": [{"name": e, "secret": {"secretName": e}} for e in (SECRET, GATEWAY)],
    }
    rbac = {"apiVersion": f"{_RBAC}/v1", "metadata": metadata}
    rule = {"apiGroups": [GROUP], "resources": ["loraadapters"], "verbs": ["list", "watch"]}
    slices = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["get"]}
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", **metadata},
        "subjects": [{"kind": "ServiceAccount", **metadata}],
    }
    return [
        _secret(GATEWAY, {"key": state.secret_for("gateway")}),
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
        rbac | {"kind": "Role", "rules": [rule, slices]},
        rbac | {"kind": "RoleBinding", **binding},
        deployment,
    ]


def minio(state: SandboxState) -> Json:
    """Returns MinIO's Deployment. Scaling it to zero shows what an outage of the store does."""
    address = state.url("s3").removeprefix("http://")
    variables = {
        "MINIO_ROOT_USER": "$(AWS_ACCESS_KEY_ID)",
        "MINIO_ROOT_PASSWORD": "$(AWS_SECRET_ACCESS_KEY)",
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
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
    sidecar: bool = False,
    restricted: bool = False,
) -> Json:
    """Returns a Triton Deployment. `sidecar` and `restricted` use the default pool's Secrets."""
    remote = f"s3://{state.url('s3')}/{store.removeprefix('s3://')}"
    command = [
        "tritonserver",
        f"--model-repository={_REPOSITORY if sidecar else remote}",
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
            "httpGet": {"path": f"/v2/models/{READINESS_MODEL}/ready", "port": "http"},
            "periodSeconds": 1,
            "timeoutSeconds": 5,
        },
    }
    variables = {"AWS_DEFAULT_REGION": REGION}
    deployment = _deployment(name, replicas, image, command, variables, container)
    pod = deployment["spec"]["template"]["spec"]
    if sidecar:
        _add_sidecar(state, pod, store)
    if restricted:
        _restrict(pod)
    if gpu:
        # The pool's label stays, so that Deployments on several types make one pool.
        deployment["metadata"]["name"] += f"-{gpu.lower()}"
        deployment["spec"]["selector"]["matchLabels"]["gpu"] = gpu
        pod |= {
            "nodeSelector": {"nvidia.com/gpu.product": gpu},
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        }
    return deployment


def _restrict(pod: Json) -> None:
    triton = pod["containers"][0]
    key = {"secretKeyRef": {"name": KEY_SECRET, "key": "key"}}
    triton["env"].append({"name": "TRITON_API_KEY", "valueFrom": key})
    for flag in ("--http-restricted-api", "--grpc-restricted-protocol"):
        triton["command"].append(f"{flag}={_RESTRICTION}")
    for sidecar in pod.get("initContainers", ()):
        sidecar["args"].append(f"--triton-keys=/secrets/{KEY_SECRET}")
        sidecar["volumeMounts"].append({"name": KEY_SECRET, "mountPath": f"/secrets/{KEY_SECRET}"})
        pod["volumes"].append({"name": KEY_SECRET, "secret": {"secretName": KEY_SECRET}})


def _add_sidecar(state: SandboxState, pod: Json, store: str) -> None:
    repository = {"name": "repository", "mountPath": _REPOSITORY}
    secrets = (SECRET, SIDECAR_SECRET)
    container = {
        "name": "sidecar",
        "image": "sandbox/triton-lora-operator",
        "restartPolicy": "Always",
        "command": ["triton-lora", "sidecar"],
        "args": [
            f"--store={store}",
            f"--endpoint={state.url('s3')}",
            f"--region={REGION}",
            f"--repository={_REPOSITORY}",
            f"--store-keys=/secrets/{SECRET}",
            f"--token-file=/secrets/{SIDECAR_SECRET}/{TOKEN_KEY}",
            "--records=/records",
        ],
        "env": [
            {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}}
            for name, field in (("POD_UID", "metadata.uid"), ("NODE_NAME", "spec.nodeName"))
        ],
        "startupProbe": {
            "httpGet": {"path": HEALTH, "port": _SIDECAR_PORT},
            "periodSeconds": 1,
            "failureThreshold": 120,
        },
        "volumeMounts": [
            repository,
            {"name": "records", "mountPath": "/records"},
            *({"name": e, "mountPath": f"/secrets/{e}"} for e in secrets),
        ],
    }
    pod["initContainers"] = [container]
    del pod["containers"][0]["envFrom"]
    pod["containers"][0]["volumeMounts"] = [repository | {"readOnly": True}]
    pod["volumes"] = [
        {"name": "repository", "emptyDir": {}},
        {"name": "records", "configMap": {"name": FALLBACK_CONFIG_MAP, "optional": True}},
        *({"name": each, "secret": {"secretName": each}} for each in secrets),
    ]


def pool(
    state: SandboxState,
    name: str = POOL,
    store: str = STORE_URI,
    sidecar: bool = False,
    restricted: bool = False,
) -> Json:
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
            "allowedSources": [{"prefix": "hf://"}, {"prefix": "s3://adapters/"}],
            **({"sidecar": {"secretRef": {"name": SIDECAR_SECRET}}} if sidecar else {}),
            **({"restrictedApi": {"secretRef": {"name": KEY_SECRET}}} if restricted else {}),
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
