"""The command lines of etcd and of Kubernetes' own programs."""

from triton_lora.sandbox.state import SandboxState

# Each adapter has a Service.
SERVICE_RANGE = "10.96.0.0/20"


def etcd(state: SandboxState) -> list[str]:
    client, peer, pki = state.url("etcd"), state.url("etcd-peer"), state.pki
    tls = [
        f"--{side}{flag}"
        for side in ("", "peer-")
        for flag in (
            f"cert-file={pki}/server.crt",
            f"key-file={pki}/server.key",
            f"trusted-ca-file={pki}/ca.crt",
            "client-cert-auth",
        )
    ]
    return [
        "etcd",
        f"--data-dir={state.data}/etcd",
        f"--listen-client-urls={client}",
        f"--advertise-client-urls={client}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
        "--logger=zap",
        "--log-level=warn",
        "--unsafe-no-fsync",
        *tls,
    ]


def api_server(state: SandboxState) -> list[str]:
    pki = state.pki
    return [
        "kube-apiserver",
        f"--etcd-servers={state.url('etcd')}",
        f"--etcd-cafile={pki}/ca.crt",
        f"--etcd-certfile={pki}/server.crt",
        f"--etcd-keyfile={pki}/server.key",
        f"--bind-address={state.host}",
        f"--advertise-address={state.host}",
        f"--secure-port={state.ports['api']}",
        f"--tls-cert-file={pki}/server.crt",
        f"--tls-private-key-file={pki}/server.key",
        f"--client-ca-file={pki}/ca.crt",
        f"--kubelet-client-certificate={pki}/server.crt",
        f"--kubelet-client-key={pki}/server.key",
        f"--kubelet-certificate-authority={pki}/ca.crt",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={pki}/service-accounts.key",
        f"--service-account-signing-key-file={pki}/service-accounts.key",
        f"--service-cluster-ip-range={SERVICE_RANGE}",
        # Endpoints refuse a loopback address.
        "--endpoint-reconciler-type=none",
        # No node controller runs that would remove a new node's not-ready taint.
        "--disable-admission-plugins=TaintNodesByCondition",
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        f"--audit-policy-file={_write_audit_policy(state)}",
        f"--audit-log-path={state.logs}/audit.log",
        "--profiling=false",
    ]


def controller_manager(state: SandboxState) -> list[str]:
    return [
        "kube-controller-manager",
        *_client_flags(state, "controller-manager"),
        # No kubelet renews the node's lease.
        "--controllers=*,-node-lifecycle-controller",
        "--use-service-account-credentials",
        f"--service-account-private-key-file={state.pki}/service-accounts.key",
        f"--root-ca-file={state.pki}/ca.crt",
        f"--flex-volume-plugin-dir={state.data}/flex-volumes",
    ]


def scheduler(state: SandboxState) -> list[str]:
    return ["kube-scheduler", *_client_flags(state, "scheduler")]


def _client_flags(state: SandboxState, user: str) -> list[str]:
    return [
        f"--kubeconfig={state.pki}/{user}.kubeconfig",
        "--secure-port=0",
        "--leader-elect=false",
        "--kube-api-qps=200",
        "--kube-api-burst=400",
    ]


def _write_audit_policy(state: SandboxState) -> str:
    """Writes the policy by which logs/audit.log gets the operator's writes, except its Lease."""
    path = state.data / "audit-policy.yaml"
    path.write_text(
        "apiVersion: audit.k8s.io/v1\n"
        "kind: Policy\n"
        "omitStages: [RequestReceived]\n"
        "rules:\n"
        "  - level: None\n"
        "    resources: [{group: coordination.k8s.io}]\n"
        "  - level: Metadata\n"
        "    users: ['system:serviceaccount:default:triton-lora-operator']\n"
        "    verbs: [create, update, patch, delete, deletecollection]\n"
    )
    return str(path)
