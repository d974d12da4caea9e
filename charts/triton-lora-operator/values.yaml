# One replica is the leader, and the others stand by.
replicas: 2

# The namespaces to serve, each through a Role. An empty list serves all, through a ClusterRole.
watchNamespaces: []

rbac:
  # With watchNamespaces, false leaves out every ClusterRole. Nodes then cannot be read, so each
  # TritonPool has to name its GPU type and its memory budget.
  clusterScoped: true
  # Adds the resources to the built-in role `view`, and writing LoraAdapters to `edit`.
  aggregate: true

# The four targets of the Dockerfile. An empty tag means the chart's appVersion.
images:
  # Replaces the registry of all four, as in mirror.example:5000/ml.
  registry: ""
  operator:
    repository: triton-lora-operator
    tag: ""
    digest: ""
  # Runs the snapshot, inspect and export Jobs, and the builds for onnxruntime.
  builder:
    repository: triton-lora-builder
    tag: ""
    digest: ""
  # Run the builds for tensorrt and tensorrt-llm. The server's release is added to the tag, as in
  # 0.3.0-25.10, so their digests go into the TritonPool's `builders`.
  tensorrtBuilder:
    repository: triton-lora-tensorrt-builder
    tag: ""
  tensorrtLlmBuilder:
    repository: triton-lora-tensorrt-llm-builder
    tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, which must also exist in each namespace where Jobs run.
  pullSecrets: []

# For BaseModels that name no backend: tensorrt, onnxruntime, vllm or tensorrt-llm.
defaultBackend: tensorrt

crds:
  # They are upgraded with the chart and kept when it is uninstalled.
  install: true

# A Job that stops the operator and takes its finalizers off before an uninstall.
detachOnUninstall: true

# How long a standby waits for a silent leader. A leader that cannot renew exits after 2/3 of this.
leaseSeconds: 15

logs:
  # json or text.
  format: json
  # debug, info, warning or error.
  level: info

metrics:
  # The port of the metrics and of the health probes.
  port: 8479
  # The label `job` that the alerts select. The default is <namespace>/<Deployment>.
  job: ""
  # These two need the Prometheus operator's CRDs, and the labels that your Prometheus selects.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

networkPolicy:
  enabled: false
  # The peers that may read the metrics. Nothing else comes in.
  metricsFrom: []
  # Add `to` for your addresses, and change the ports where yours differ.
  egress:
    # DNS.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    # The API server, and the store.
    - ports: [{port: 443}, {port: 6443}, {port: 9000}]
    # Triton's gRPC port, and the sidecar.
    - ports: [{port: 8001}, {port: 8003}]

podDisruptionBudget:
  # Applies only with more than one replica.
  enabled: true

serviceAccount:
  # For a cloud identity, such as eks.amazonaws.com/role-arn.
  annotations: {}

resources:
  requests:
    cpu: 100m
    memory: 256Mi
  limits:
    memory: 1Gi

extraEnv: []
# For a private CA or a token file.
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# An empty list spreads the replicas over nodes and zones, where that is possible.
topologySpreadConstraints: []
