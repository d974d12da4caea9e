# Generated from the models by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: basemodels.triton-lora.dev
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: triton-lora.dev
  scope: Namespaced
  names:
    kind: BaseModel
    plural: basemodels
    singular: basemodel
    categories:
    - triton-lora
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Pool
      type: string
      jsonPath: .spec.pool
      priority: 0
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      priority: 0
    - name: Phase
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 0
    - name: Source
      type: string
      jsonPath: .spec.source.uri
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Digest
      type: string
      jsonPath: .status.snapshots[0].digest
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A model that adapters were trained on. Only admins should be allowed to write it.
        properties:
          apiVersion:
            type: string
            description: The API group and version.
          kind:
            type: string
            description: The kind of this object.
          metadata:
            type: object
          status:
            properties:
              observedGeneration:
                default: -1
                description: The generation of the spec that this status describes.
                type: integer
              conditions:
                default: []
                description: The standard conditions. While Ready is false, either Reconciling or Stalled
                  is true.
                items:
                  properties:
                    type:
                      description: Ready, Available, Reconciling, Stalled or Prebuilt.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause as one CamelCase word, for programs.
                      type: string
                    message:
                      description: The cause and the fix, in plain text.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this condition describes.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              attempt:
                type: string
                description: Identifies the current attempt. A change of the spec or the retry annotation
                  starts a new attempt, which clears `failure`.
              failure:
                properties:
                  reason:
                    description: The cause as one CamelCase word.
                    type: string
                  message:
                    description: The cause and the fix.
                    type: string
                required:
                - reason
                - message
                type: object
                description: Why the current attempt has stopped.
              secrets:
                type: string
                description: Identifies the versions of the Jobs' Secrets when this attempt began. If
                  access was denied, a change of one starts a new attempt.
              sourceSize:
                type: integer
                description: The size of the source in bytes, as this attempt found it. The next snapshot
                  Job requests disk for it.
              snapshots:
                default: []
                description: Copies of the source in the store, newest first.
                items:
                  properties:
                    request:
                      description: Fingerprint of the source and the store that this snapshot was made
                        for.
                      type: string
                    source:
                      properties:
                        uri:
                          description: 'The address of a folder, a weights file, a `.zip` or a `.tar.gz`:
                            `hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`,
                            `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`. A branch, tag or
                            prefix is resolved once and pinned in status. Trailing spaces are ignored.'
                          maxLength: 1024
                          pattern: ^(hf|s3|https|pvc|oci)://.+$
                          type: string
                        digest:
                          pattern: ^sha256:[0-9a-f]{64}$
                          type: string
                          description: The digest that the files must have, as status and `triton-lora
                            inspect` show it.
                      required:
                      - uri
                      type: object
                      description: The source as the spec gave it. The base keeps these files until that
                        changes.
                    resolved:
                      description: The source address, pinned to a commit if the scheme has commits.
                      type: string
                    digest:
                      description: Digest of the files.
                      type: string
                    size:
                      type: integer
                      description: The size of the files, in bytes. The Jobs' disk requests are computed
                        from it.
                    parameters:
                      type: integer
                      description: The model's parameter count. The Jobs' memory requests are computed
                        from it.
                    rules:
                      type: integer
                      description: The version of the rules that chose the files. If an operator upgrade
                        raises the version, missing files are added.
                    completedFrom:
                      type: string
                      description: The digest under an earlier operator release, which read fewer of the
                        files.
                    note:
                      type: string
                      description: Why the source could not be checked for files that an earlier operator
                        release skipped. A retry checks again.
                    lost:
                      type: boolean
                      description: True if the store has lost the files, until they are fetched again.
                  required:
                  - request
                  - resolved
                  - digest
                  type: object
                type: array
            type: object
            default:
              observedGeneration: -1
              conditions: []
              snapshots: []
            description: The files that the source resolved to.
          spec:
            properties:
              pool:
                description: The TritonPool in this namespace that serves this model's adapters.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
              source:
                properties:
                  secretRef:
                    properties:
                      name:
                        description: Name of a Secret in this namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required: &id001
                    - name
                    type: object
                    description: A Secret with credentials. For hf://, the key `HF_TOKEN` or `token`.
                      For s3://, `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and optionally `AWS_SESSION_TOKEN`.
                      For https:// and oci://, `token`, or `username` and `password`. Without it, s3://
                      uses the credentials of the pool's store, and the other schemes are anonymous.
                  endpoint:
                    maxLength: 253
                    pattern: ^https?://[-A-Za-z0-9._:\[\]]+/?$
                    type: string
                    description: The S3 or Hugging Face server. The default is the store's S3 server,
                      or the public Hub.
                  region:
                    maxLength: 63
                    pattern: ^[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?$
                    type: string
                    description: The S3 region. The default is the store's.
                  uri:
                    description: 'The address of a folder, a weights file, a `.zip` or a `.tar.gz`: `hf://org/repo[@revision][/path]`,
                      `s3://bucket/path`, `https://host/path`, `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`.
                      A branch, tag or prefix is resolved once and pinned in status. Trailing spaces are
                      ignored.'
                    maxLength: 1024
                    pattern: ^(hf|s3|https|pvc|oci)://.+$
                    type: string
                  digest:
                    pattern: ^sha256:[0-9a-f]{64}$
                    type: string
                    description: The digest that the files must have, as status and `triton-lora inspect`
                      show it.
                required:
                - uri
                type: object
                description: Where the base model's files are.
              task:
                enum:
                - text-classification
                - token-classification
                - question-answering
                - feature-extraction
                - sentence-embedding
                - causal-lm
                - image-classification
                - clip-text
                - clip-text-with-projection
                - diffusion-unet
                - diffusion-transformer
                type: string
                description: The task to build the model for, which sets its inputs and outputs. By default
                  it is detected from the base and the adapter.
              engine:
                properties:
                  backend:
                    enum:
                    - tensorrt
                    - onnxruntime
                    - tensorrt-llm
                    - vllm
                    type: string
                    description: The Triton backend to build for. The default is the operator's `defaultBackend`.
                  precision:
                    enum:
                    - fp32
                    - fp16
                    - bf16
                    type: string
                    description: The type of the weights and the arithmetic. Floating-point inputs and
                      outputs stay FP32. The default is `fp32`. For `tensorrt-llm` and `vllm` it is `bf16`
                      for a bf16 base and `fp16` for any other. `tensorrt-llm` refuses `fp32`, and so
                      does `vllm` for runtime adapters on a GPU.
                  optBatchSize:
                    maximum: 4096
                    minimum: 1
                    type: integer
                    description: The batch size that TensorRT tunes for. The default is `maxBatchSize`.
                  maxBatchSize:
                    default: 8
                    description: The largest batch that a request may hold.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  minSequenceLength:
                    maximum: 1048576
                    minimum: 1
                    type: integer
                    description: The fewest tokens in a text input. The default is 1.
                  optSequenceLength:
                    maximum: 1048576
                    minimum: 1
                    type: integer
                    description: The sequence length that TensorRT tunes for. The default is 128, or the
                      nearest allowed length.
                  maxSequenceLength:
                    maximum: 1048576
                    minimum: 2
                    type: integer
                    description: The most tokens in a text input. The default is the model's own limit,
                      up to 1024. For `tensorrt-llm` and `vllm` it counts the prompt and the answer, and
                      the default goes up to 4096.
                  textPairs:
                    type: boolean
                    description: Whether a separator token in the input starts the second text of a pair,
                      for models with segments such as BERT. The default is true, except for sentence-transformers
                      embedding models. Set it to false if training joined the texts into one string.
                  minImageSize:
                    maximum: 8192
                    minimum: 64
                    type: integer
                    description: The shortest side, in pixels, of a diffusion model's image. The default
                      is 64.
                  optImageSize:
                    maximum: 8192
                    minimum: 64
                    type: integer
                    description: The image side, in pixels, that TensorRT tunes for. The default is the
                      model's training size.
                  maxImageSize:
                    maximum: 8192
                    minimum: 128
                    type: integer
                    description: The longest side, in pixels, of a diffusion model's image. The default
                      is its training size.
                  maxNumTokens:
                    maximum: 1048576
                    minimum: 1
                    type: integer
                    description: 'For `tensorrt-llm` and `vllm`: the most tokens in one step, over all
                      requests. The default is 8192, or for `tensorrt-llm` the `maxSequenceLength` if
                      that is more.'
                  tensorParallelism:
                    maximum: 16
                    minimum: 1
                    type: integer
                    description: 'For `tensorrt-llm` and `vllm`: how many of a pod''s GPUs the model is
                      split across. The default is 1.'
                  lora:
                    properties:
                      maxRank:
                        default: 64
                        description: The highest rank that a runtime adapter may have. The ranks of a
                          stack add up.
                        maximum: 1024
                        minimum: 1
                        type: integer
                      targetModules:
                        items:
                          maxLength: 200
                          pattern: ^[A-Za-z0-9_]+(\.[A-Za-z0-9_]+)*$
                          type: string
                        maxItems: 64
                        minItems: 1
                        type: array
                        description: The modules that runtime adapters may change, each by the end of
                          its name as in PEFT, such as `q_proj`. `[all]` takes every linear and convolution
                          layer. The default is the layers that trainers adapt by default.
                    type: object
                    description: The ranks and modules that the shared engine accepts from runtime adapters.
                type: object
                default:
                  maxBatchSize: 8
                description: How the model is built. A change rebuilds every adapter of this base.
                x-kubernetes-validations:
                - message: optBatchSize exceeds maxBatchSize
                  rule: '!has(self.optBatchSize) || !has(self.maxBatchSize) || self.optBatchSize <= self.maxBatchSize'
                - message: minSequenceLength exceeds optSequenceLength
                  rule: '!has(self.minSequenceLength) || !has(self.optSequenceLength) || self.minSequenceLength
                    <= self.optSequenceLength'
                - message: optSequenceLength exceeds maxSequenceLength
                  rule: '!has(self.optSequenceLength) || !has(self.maxSequenceLength) || self.optSequenceLength
                    <= self.maxSequenceLength'
                - message: minSequenceLength exceeds maxSequenceLength
                  rule: '!has(self.minSequenceLength) || !has(self.maxSequenceLength) || self.minSequenceLength
                    <= self.maxSequenceLength'
                - message: minImageSize exceeds optImageSize
                  rule: '!has(self.minImageSize) || !has(self.optImageSize) || self.minImageSize <= self.optImageSize'
                - message: optImageSize exceeds maxImageSize
                  rule: '!has(self.optImageSize) || !has(self.maxImageSize) || self.optImageSize <= self.maxImageSize'
                - message: minImageSize exceeds maxImageSize
                  rule: '!has(self.minImageSize) || !has(self.maxImageSize) || self.minImageSize <= self.maxImageSize'
              serving:
                properties:
                  instances:
                    default: 1
                    description: Copies of the model that run side by side on each GPU of a replica.
                    maximum: 64
                    minimum: 1
                    type: integer
                  dynamicBatching:
                    properties:
                      enabled:
                        default: true
                        description: Whether Triton joins waiting requests of equal shape into batches.
                        type: boolean
                      maxQueueDelayMicroseconds:
                        default: 0
                        description: How long a request may wait for others to join it.
                        maximum: 60000000
                        minimum: 0
                        type: integer
                      preferredBatchSizes:
                        default: []
                        description: Batch sizes that run as soon as they are reached. None may exceed
                          `engine.maxBatchSize`.
                        items:
                          maximum: 4096
                          minimum: 1
                          type: integer
                        maxItems: 16
                        type: array
                    type: object
                    default:
                      enabled: true
                      maxQueueDelayMicroseconds: 0
                      preferredBatchSizes: []
                    description: How requests are joined into batches.
                  kvCacheTokens:
                    maximum: 2147483647
                    minimum: 64
                    type: integer
                    description: 'For language models: how many tokens an engine''s key-value cache holds.
                      The default is `maxBatchSize` times `maxSequenceLength`.'
                  loraCache:
                    properties:
                      hostMemory:
                        default: 1Gi
                        description: 'For `tensorrt-llm`: host memory for cached adapters. It is raised
                          if it cannot hold one adapter of `engine.lora.maxRank`.'
                        type: string
                        x-kubernetes-validations:
                        - rule: self.matches(r'^([0-9]{1,6}(\.[0-9]{1,3})?)(Ki|Mi|Gi|Ti|k|M|G|T)$')
                          message: write a size as Kubernetes does, such as 512Mi or 20Gi
                        maxLength: 32
                      gpuFraction:
                        default: 0.05
                        description: 'For `tensorrt-llm`: the share of free GPU memory that holds the
                          adapters of running requests. It is raised if it cannot hold one adapter of
                          `engine.lora.maxRank`.'
                        minimum: 0
                        exclusiveMinimum: true
                        maximum: 0.9
                        type: number
                      maxAdapters:
                        maximum: 256
                        minimum: 1
                        type: integer
                        description: 'For `vllm`: how many adapters the engine holds at once. Each reserves
                          the GPU memory of an adapter of `engine.lora.maxRank`. The default is `engine.maxBatchSize`,
                          up to 16.'
                    type: object
                    description: 'For language models: the engine''s cache of runtime adapters. An evicted
                      adapter is sent to the engine again with its next request.'
                type: object
                default:
                  instances: 1
                  dynamicBatching:
                    enabled: true
                    maxQueueDelayMicroseconds: 0
                    preferredBatchSizes: []
                description: How Triton runs the models. A change rolls every adapter out again, with
                  no build.
              memory:
                type: string
                description: The memory that one loaded revision counts against a pod's budget, with all
                  its instances, such as `7Gi`. The default is an estimate from the build.
                x-kubernetes-validations:
                - rule: self.matches(r'^([0-9]{1,6}(\.[0-9]{1,3})?)(Ki|Mi|Gi|Ti|k|M|G|T)$')
                  message: write a size as Kubernetes does, such as 512Mi or 20Gi
                maxLength: 32
              rollout:
                description: Rollout defaults for this base's adapters.
                properties:
                  steps:
                    items:
                      properties:
                        replicas:
                          maxLength: 4
                          pattern: ^([1-9][0-9]?|100)%$
                          x-kubernetes-int-or-string: true
                          x-kubernetes-validations:
                          - message: give a count from 1, or a share from 1% to 100%
                            rule: type(self) != int || self >= 1
                          description: How many replicas run the new revision after this step, such as
                            `1` or `25%`.
                        pause:
                          properties:
                            duration:
                              minLength: 2
                              type: string
                              description: How long to wait. Without it, the rollout waits until it is
                                promoted.
                              x-kubernetes-validations:
                              - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                                message: write a duration in whole hours, minutes and seconds, such as
                                  5m or 1h30m
                              maxLength: 32
                          type: object
                          description: 'Wait for a duration. With `pause: {}`, wait until the rollout
                            is promoted.'
                        analysis:
                          properties:
                            duration:
                              default: 2m
                              description: The minimum time to measure for. A clear rise in errors fails
                                the step sooner.
                              minLength: 2
                              type: string
                              x-kubernetes-validations:
                              - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                                message: write a duration in whole hours, minutes and seconds, such as
                                  5m or 1h30m
                              maxLength: 32
                            minRequests:
                              default: 100
                              description: The requests that each of the two revisions must get. Until
                                then, the result is inconclusive and the analysis continues.
                              maximum: 1000000000
                              minimum: 1
                              type: integer
                            maxErrorRateIncrease:
                              default: 0.01
                              description: How far the new revision's error rate may exceed the old one's.
                                0.01 is one percentage point.
                              maximum: 1
                              minimum: 0
                              type: number
                            maxLatencyRatio:
                              default: 1.5
                              description: The highest allowed mean latency, as a multiple of the old
                                revision's.
                              maximum: 1000
                              minimum: 1
                              type: number
                          type: object
                          description: Compare the switched replicas' errors and latency with the old
                            revision's.
                      type: object
                      x-kubernetes-validations:
                      - message: a step has exactly one of replicas, pause and analysis
                        rule: '[has(self.replicas), has(self.pause), has(self.analysis)].exists_one(is,
                          is)'
                    maxItems: 20
                    type: array
                    description: The canary steps of an update. All replicas switch after the last step,
                      or at once if there are none. A first revision and a rollback skip the steps.
                  deadline:
                    minLength: 2
                    type: string
                    description: How long a step may overrun its own duration before all replicas are
                      rolled back. Builds and manual pauses do not count. The default is 1h.
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                      message: write a duration in whole hours, minutes and seconds, such as 5m or 1h30m
                    maxLength: 32
                  rollbackWindow:
                    minLength: 2
                    type: string
                    description: How long the previous revision stays loaded, so that a rollback need
                      not load it. The default is 5m.
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                      message: write a duration in whole hours, minutes and seconds, such as 5m or 1h30m
                    maxLength: 32
                  allowInterfaceChange:
                    type: boolean
                    description: Allow a revision with different inputs, outputs or labels, or a smaller
                      maximum batch size.
                  allowDowntime:
                    type: boolean
                    description: Allow the only replica to unload the old revision before it loads the
                      new one, if both do not fit in memory.
                  drainQuietPeriod:
                    minLength: 2
                    type: string
                    description: How long a replica that is out of traffic must go without a request before
                      the adapter is unloaded from it. The default is 10s.
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                      message: write a duration in whole hours, minutes and seconds, such as 5m or 1h30m
                    maxLength: 32
                  drainTimeout:
                    minLength: 2
                    type: string
                    description: The longest wait for `drainQuietPeriod`. After it, clients that still
                      hold a connection get errors. The default is 5m.
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                      message: write a duration in whole hours, minutes and seconds, such as 5m or 1h30m
                    maxLength: 32
                type: object
              loadAllAtOnce:
                default: false
                description: Load a new revision on all replicas at once. By default, one replica loads
                  it first. This saves the time of one load, but a model that crashes Triton, for example
                  by running out of memory, then crashes every replica.
                type: boolean
              allowedSources:
                items:
                  properties:
                    secretRef:
                      properties:
                        name:
                          description: Name of a Secret in this namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                      required: *id001
                      type: object
                      description: A Secret with credentials. For hf://, the key `HF_TOKEN` or `token`.
                        For s3://, `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and optionally `AWS_SESSION_TOKEN`.
                        For https:// and oci://, `token`, or `username` and `password`. Without it, s3://
                        uses the credentials of the pool's store, and the other schemes are anonymous.
                    endpoint:
                      maxLength: 253
                      pattern: ^https?://[-A-Za-z0-9._:\[\]]+/?$
                      type: string
                      description: The S3 or Hugging Face server. The default is the store's S3 server,
                        or the public Hub.
                    region:
                      maxLength: 63
                      pattern: ^[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?$
                      type: string
                      description: The S3 region. The default is the store's.
                    prefix:
                      description: 'Addresses at or below this one are allowed. It matches whole path
                        segments: `s3://a/b` allows `s3://a/b/c` and not `s3://a/bc`.'
                      maxLength: 1024
                      pattern: ^(hf|s3|https|pvc|oci)://.*$
                      type: string
                  required:
                  - prefix
                  type: object
                maxItems: 64
                type: array
                description: The only places that adapters may come from. The longest matching prefix
                  supplies the credentials. The default is the pool's `allowedSources`.
              build:
                properties:
                  serviceAccountName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: The Jobs' service account, for a cloud identity. The default is `default`.
                      The pods get no API token.
                  resources:
                    properties:
                      requests:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: Resource requests, as in a container. The default is 500m of CPU,
                          and the memory and ephemeral-storage that each Job needs for a base of this
                          size.
                        type: object
                      limits:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: Resource limits, as in a container. A TensorRT build gets one `nvidia.com/gpu`,
                          unless another `nvidia.com/` resource, such as a MIG slice, is named here.
                        type: object
                    type: object
                    description: Resources for all Jobs. A request or limit replaces the computed request
                      for that resource. Only export and build Jobs get devices such as GPUs.
                  tolerations:
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    maxItems: 32
                    type: array
                    description: Tolerations for all Jobs. A TensorRT build also tolerates the taint `nvidia.com/gpu`.
                  podTemplate:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: Pod `metadata` and `spec` to merge into every Job's pod. The Job's container
                      is named `job`.
                  cacheVolume:
                    properties:
                      claimName:
                        description: A PersistentVolumeClaim in this namespace that every build node can
                          mount for writing.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - claimName
                    type: object
                    description: A volume on which export, build and pack Jobs cache bases and ONNX exports,
                      so that each is downloaded once.
                  queueName:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: The Kueue LocalQueue of the build Jobs.
                  maxParallel:
                    default: 4
                    description: The most build Jobs of this base that run at once. Inspect Jobs have
                      a separate limit of the same size.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  maxFailures:
                    default: 3
                    description: When a change rebuilds all adapters, stop once this many have failed,
                      unless successes outnumber failures.
                    maximum: 100000
                    minimum: 1
                    type: integer
                  timeout:
                    default: 4h
                    description: The time limit for one attempt of a Job, counted from when its pod is
                      on a node.
                    maxLength: 18
                    minLength: 2
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                      message: write a duration in whole hours, minutes and seconds, such as 5m or 1h30m
                    - rule: '!self.matches(r''^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$'') || duration(self)
                        > duration(''0s'')'
                      message: must be above zero
                type: object
                default:
                  maxParallel: 4
                  maxFailures: 3
                  timeout: 4h
                description: How the Jobs for this base and its adapters run.
            required:
            - pool
            - source
            type: object
            description: The base model's source, and how its adapters are built and served.
            x-kubernetes-validations:
            - message: a preferred batch size exceeds engine.maxBatchSize
              rule: self.serving.dynamicBatching.preferredBatchSizes.all(n, n <= self.engine.maxBatchSize)
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63 && !self.metadata.name.contains('.')
          message: the name must have at most 63 characters and no dot
