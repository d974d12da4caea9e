# The Deployment, the Service and the TritonPool take the release's name, or this one.
name: ""
# null leaves the number to an autoscaler.
replicas: 2

images:
  # Replaces each image's own registry, such as mirror.example/ml.
  registry: ""
  triton:
    repository: nvcr.io/nvidia/tritonserver
    tag: 25.10-py3
    digest: ""
  # The operator's image, which also makes the Secrets. Set its repository or the registry above.
  # An empty tag means the chart's appVersion.
  sidecar:
    repository: triton-lora-operator
    tag: ""
    digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

store:
  # Required: s3://bucket/prefix. No other pool may use it.
  uri: ""
  # For a server other than AWS, such as http://minio.ml.svc:9000.
  endpoint: ""
  region: ""
  # Holds AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without it, each pod uses its own identity.
  existingSecret: ""
  # A Secret with read-only keys for these pods. The default is existingSecret.
  readerSecret: ""

# Where adapters may come from, for each BaseModel without a list of its own. null allows public
# hf:// repositories alone. An s3:// prefix without a secretRef is read with the store's keys.
#   allowedSources: [{prefix: "hf://"}, {prefix: "s3://adapters/"}]
allowedSources: null

# Pulls models into a local repository. Without it, Triton reads the store and holds its keys.
sidecar:
  enabled: true
  port: 8003
  # Holds `token`. Without it, a hook makes the Secret <name>-sidecar once.
  existingSecret: ""
  # The limit of the repository's volume. Empty leaves it to the node's disk.
  repositorySize: ""
  resources:
    requests:
      cpu: 100m
      memory: 192Mi
    limits:
      memory: 512Mi
  extraEnv: []
  extraVolumeMounts: []

# For the backend tensorrt-llm. Turns the sidecar on. Also set images.triton.tag to an image that
# has the backend, such as 26.07-trtllm-python-py3.
tensorrtLlm:
  enabled: false
  # Triton starts the ranks itself, so that an engine for several GPUs can be replaced.
  orchestrator: false
  # Every token passes through one of these, and Triton drops tokens when one is far behind.
  httpThreads: 32

# For the backend vllm. Turns the sidecar on. Also set images.triton.tag to an image that has vLLM,
# such as 26.07-vllm-python-py3.
vllm:
  enabled: false
  # As for tensorrtLlm.
  httpThreads: 32

# OpenAI's API, reranking and classification for this pool's adapters, as the Service
# <name>-gateway. It runs the sidecar's image, under the pool's service account.
gateway:
  enabled: false
  # null leaves the number to an autoscaler.
  replicas: 2
  # Holds the clients' `key`. Without it, a hook makes the Secret <name>-gateway once.
  existingSecret: ""
  maxBodyBytes: 2097152
  # The most texts in one request.
  maxBatch: 512
  # How long answers that are under way may take when a pod stops.
  drainSeconds: 120
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests:
      cpu: 250m
      memory: 512Mi
    limits:
      memory: 2Gi
  extraEnv: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []

# Requires a key for these parts of Triton's API, over HTTP and gRPC.
restrictedApi:
  enabled: true
  apis: [model-repository, logging, trace, shared-memory]
  # Holds `key`. Without it, a hook makes the Secret <name>-api-key once.
  existingSecret: ""

# For gRPC. Triton has no TLS for HTTP.
tls:
  enabled: false
  # Holds tls.crt, tls.key and ca.crt, as cert-manager writes them.
  existingSecret: ""
  # A name in the certificate. The default is <name>.<namespace>.svc.
  serverName: ""
  # The operator's tls.crt and tls.key. With it, every gRPC client needs a certificate of that CA.
  clientSecret: ""

pool:
  create: true
  # Further fields of the TritonPool, such as memoryBudgets or prebuildFor.
  spec: {}

# The nvidia.com/gpu of each pod. A TensorRT build takes one more. For a GPU slice with another
# resource name, set 0 and name it in resources.limits.
gpus: 1
# Triton's pool on each GPU, through which runtime adapters' factors reach the engine. What does not
# fit goes through host memory, slowly. 0 leaves Triton's 64 MiB, as do tensorrtLlm and vllm.
cudaPoolMiB: 512
# Loads the image's own CUDA driver libraries, for a data centre GPU whose driver is older than
# the image needs. With a driver that is new enough, CUDA may then fail to start.
cudaCompatibility: false
# Triton's resources. One without a request or limit here requests cpu 500m, memory 4Gi or
# ephemeral-storage 10Gi. A pod that uses more than it requests is among the first to be evicted.
resources: {}
# /dev/shm, through which the python backend gets its tensors. It counts as the pod's memory.
sharedMemorySize: 2Gi
# /tmp, where Triton's own S3 reader keeps each loaded model. Empty leaves it to the node's disk.
scratchSize: ""
# The sleep before SIGTERM, after which Triton refuses connections. With placed adapters, make it
# longer than one model load.
preStopSeconds: 10
# How long requests in flight may then take.
drainSeconds: 30
# After a change of image, new pods may have to wait for their engines.
strategy:
  rollingUpdate:
    maxUnavailable: 0
    maxSurge: 1
readinessProbe:
  periodSeconds: 2
  timeoutSeconds: 5

service:
  type: ClusterIP
  annotations: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: false
  # Each is a list of NetworkPolicy peers, and an empty one admits nobody.
  # HTTP and gRPC. The default is this namespace.
  clients:
    - podSelector: {}
  # The gateway's API. The default is this namespace.
  gatewayClients:
    - podSelector: {}
  # gRPC and the sidecar.
  operator:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: triton-lora
      podSelector:
        matchLabels:
          app.kubernetes.io/name: triton-lora-operator
  # Triton's metrics, and the gateway's.
  monitoring: []
  # Egress rules, which must admit DNS and the store. Without any, egress is not limited.
  egress: []

serviceAccount:
  create: true
  # The default is the pool's name.
  name: ""
  # For a cloud identity, such as eks.amazonaws.com/role-arn.
  annotations: {}

# NVIDIA's images have the user 1000. On OpenShift, each id of 1000 is left out.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  seccompProfile:
    type: RuntimeDefault

command: [tritonserver]
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""
