"""The command lines and settings of the node's programs."""

import json
import resource

from tests.node.machine.images import PAUSE, TAG
from tests.node.machine.state import NODE
from tests.node.machine.surroundings import BRIDGE
from triton_lora.sandbox import control_plane
from triton_lora.sandbox.control_plane import SERVICE_RANGE

USERS = {"kubelet": f"CN=system:node:{NODE},O=system:nodes", "proxy": "CN=system:kube-proxy"}
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
# Probing for them can load kernel modules.
_UNUSED_SNAPSHOTTERS = ", ".join(
    f'"io.containerd.snapshotter.v1.{name}"' for name in ("aufs", "btrfs", "devmapper", "zfs")
)


def api_server(state):
    """The sandbox's, without its allowances for a node that is none."""
    ours = {
        "--authorization-mode": "Node,RBAC",
        "--disable-admission-plugins": None,
        "--endpoint-reconciler-type": None,
        "--audit-log-path": None,
        "--audit-policy-file": None,
        "--kubelet-client-certificate": state.pki / "admin.crt",
        "--kubelet-client-key": state.pki / "admin.key",
        "--kubelet-preferred-address-types": "InternalIP",
    }
    return _changed(control_plane.api_server(state), ours)


def controller_manager(state):
    return _changed(control_plane.controller_manager(state), {"--controllers": None})


def _changed(command, flags):
    kept = [word for word in command if word.partition("=")[0] not in flags]
    return kept + [f"{flag}={value}" for flag, value in flags.items() if value]


def containerd(state):
    addresses = {
        "type": "host-local",
        "subnet": state.pod_range,
        "gateway": state.host,
        "routes": [{"dst": SERVICE_RANGE}],
    }
    bridge = {"type": "bridge", "bridge": BRIDGE, "isGateway": True, "hairpinMode": True}
    network = {"cniVersion": "1.0.0", "name": BRIDGE, "plugins": [bridge | {"ipam": addresses}]}
    (state.data / "cni").mkdir()
    _write(state, "cni/pods.conflist", json.dumps(network))
    settings = f"""
        version = 2
        # It would make a folder in this machine's /opt.
        disabled_plugins = ["io.containerd.internal.v1.opt", {_UNUSED_SNAPSHOTTERS}]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}:{TAG}"
        disable_apparmor = true
        # Root may lack CAP_SYS_RESOURCE, and could then not lower a score.
        restrict_oom_score_adj = true
        cni.bin_dir = "{state.programs.debian}/usr/lib/cni"
        cni.conf_dir = "{state.data}/cni"
    """
    return ["containerd", f"--config={_write(state, 'containerd.toml', settings)}"]


def kubelet(state):
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
        "authentication": {"x509": {"clientCAFile": f"{state.pki}/ca.crt"}},
        "tlsCertFile": f"{state.pki}/server.crt",
        "tlsPrivateKeyFile": f"{state.pki}/server.key",
        "clusterDNS": [state.host],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": f"{state.data}/flex-volumes",
        "failCgroupV1": False,
        "failSwapOn": False,
        "protectKernelDefaults": True,
        # Both as they are, since root may lack CAP_SYS_RESOURCE.
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        # The disk is the machine's and may be nearly full, and an image could not be got again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "100Mi"},
        "nodeStatusUpdateFrequency": "2s",
    }
    return [
        "kubelet",
        f"--config={_write(state, 'kubelet.json', json.dumps(settings))}",
        f"--kubeconfig={state.pki}/kubelet.kubeconfig",
        f"--node-ip={state.host}",
    ]


def proxy(state):
    """It takes its usual second between two syncs, so endpoints lag as they do elsewhere."""
    return [
        "kube-proxy",
        f"--kubeconfig={state.pki}/proxy.kubeconfig",
        f"--cluster-cidr={state.pod_range}",
        "--proxy-mode=iptables",
        "--iptables-localhost-nodeports=false",
        "--oom-score-adj=0",
        # Zero leaves the kernel's own values.
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-close-wait=0",
        "--conntrack-tcp-timeout-established=0",
    ]


def dns(state):
    """It forwards nothing, so only the cluster's names resolve."""
    zone = f"""
        cluster.local {{
            bind {state.host}
            errors
            kubernetes {{
                kubeconfig {state.kubeconfig} sandbox
            }}
        }}
    """
    return [str(state.programs.coredns), f"-conf={_write(state, 'Corefile', zone)}"]


def _write(state, name, text):
    path = state.data / name
    path.write_text(text)
    return path
