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
        description: A model that adapters are merged into. Writing it is an admin's right.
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
                description: Ready, and while it is false either Reconciling or Stalled.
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
                      description: The cause and the fix, for people.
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
                description: Changes with the spec and the retry annotation, and with it a failure is
                  forgotten.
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
                description: Why this attempt has stopped.
              sourceSize:
                type: integer
                description: The bytes that this attempt found at the source. Its next Job asks for that
                  much disk.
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
                          description: '`hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`,
                            `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`: a folder, a weights
                            file, a `.zip` or a `.tar.gz`. A branch, tag or prefix is resolved once and
                            pinned in status.'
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
                      description: What the spec said. While it says the same, the base keeps these files.
                    resolved:
                      description: The source's address, pinned to a commit where it has one.
                      type: string
                    digest:
                      description: Digest of the files.
                      type: string
                    size:
                      type: integer
                      description: The bytes of the files. The Jobs' disk requests follow from it.
                    parameters:
                      type: integer
                      description: How many weights the model has. The Jobs' memory requests follow from
                        it.
                    rules:
                      type: integer
                      description: The version of the rules that chose the files. After an upgrade, missing
                        ones are added.
                    completedFrom:
                      type: string
                      description: The digest under an earlier release, which read fewer of the files.
                    note:
                      type: string
                      description: Why the source could not be checked for such files. A retry checks
                        again.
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
            description: The bytes that the source was resolved to.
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
                    description: Credentials. For hf://, the key `HF_TOKEN` or `token`. For s3://, `AWS_ACCESS_KEY_ID`,
                      `AWS_SECRET_ACCESS_KEY` and optionally `AWS_SESSION_TOKEN`. For https:// and oci://,
                      `token`, or `username` and `password`. Without it, s3:// is read as the pool's store
                      is, and the others anonymously.
                  endpoint:
                    maxLength: 253
                    pattern: ^https?://[-A-Za-z0-9._:\[\]]+/?$
                    type: string
                    description: The S3 or Hugging Face server, where it is not the store's or the public
                      one.
                  region:
                    maxLength: 63
                    pattern: ^[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?$
                    type: string
                    description: The S3 region, where it is not the store's.
                  uri:
                    description: '`hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`,
                      `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`: a folder, a weights file,
                      a `.zip` or a `.tar.gz`. A branch, tag or prefix is resolved once and pinned in
                      status.'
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
                description: The base model's files.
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
                type: string
                description: What the model is built for. It is detected where base and adapter leave
                  no doubt.
              engine:
                properties:
                  backend:
                    enum:
                    - tensorrt
                    - onnxruntime
                    - tensorrt-llm
                    type: string
                    description: The Triton backend to build for. The default is the operator's `defaultBackend`.
                  precision:
                    enum:
                    - fp32
                    - fp16
                    - bf16
                    type: string
                    description: The type of the weights and the arithmetic. Floating-point inputs and
                      outputs stay FP32. The default is `fp32`. `tensorrt-llm` refuses that, and its default
                      is `bf16` for a base in bf16 and `fp16` for any other.
                  optBatchSize:
                    maximum: 4096
                    minimum: 1
                    type: integer
                    description: The batch size that TensorRT tunes for. The default is the largest.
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
                    description: The length that TensorRT tunes for. The default is 128, or the nearest
                      that is allowed.
                  maxSequenceLength:
                    maximum: 1048576
                    minimum: 2
                    type: integer
                    description: The most tokens in a text input. The default is the model's own limit,
                      up to 1024. For `tensorrt-llm` it counts the prompt and the answer, and the default
                      goes up to 4096.
                  textPairs:
                    type: boolean
                    description: Whether a separator inside the input starts the second text of a pair,
                      for a model with segments such as BERT. The default is true, but for a sentence-transformers
                      embedding model. Set false if training joined texts by hand.
                  minImageSize:
                    maximum: 8192
                    minimum: 64
                    type: integer
                    description: The shortest side, in pixels, of a UNet's image. The default is 64.
                  optImageSize:
                    maximum: 8192
                    minimum: 64
                    type: integer
                    description: The side that TensorRT tunes for. The default is what the UNet was trained
                      on.
                  maxImageSize:
                    maximum: 8192
                    minimum: 128
                    type: integer
                    description: The longest side, in pixels, of a UNet's image. The default is what it
                      was trained on.
                  maxNumTokens:
                    maximum: 1048576
                    minimum: 1
                    type: integer
                    description: 'For `tensorrt-llm`: the most tokens in one step, over all requests.
                      The default is 8192, or `maxSequenceLength` if that is more.'
                  tensorParallelism:
                    maximum: 16
                    minimum: 1
                    type: integer
                    description: 'For `tensorrt-llm`: the GPUs of a pod that the model is split over.
                      The default is 1.'
                  lora:
                    properties:
                      maxRank:
                        default: 64
                        description: The highest rank that a runtime adapter may have.
                        maximum: 1024
                        minimum: 1
                        type: integer
                      targetModules:
                        items:
                          enum:
                          - q_proj
                          - k_proj
                          - v_proj
                          - o_proj
                          - gate_proj
                          - up_proj
                          - down_proj
                          type: string
                        maxItems: 7
                        minItems: 1
                        type: array
                        description: The modules that runtime adapters may change. The default is all.
                          Any of `q_proj`, `k_proj` and `v_proj` enables the three, and `gate_proj` or
                          `up_proj` enables both.
                    type: object
                    description: 'For `tensorrt-llm`: what the engine that runtime adapters share is built
                      to take.'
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
                        description: Whether Triton joins waiting requests into batches.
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
                    description: 'For `tensorrt-llm`: the tokens that an engine''s key-value cache holds.
                      The default is `maxBatchSize` times `maxSequenceLength`.'
                  loraCache:
                    properties:
                      hostMemory:
                        default: 1Gi
                        description: For adapters in the pod's memory. It is raised to hold one of the
                          highest rank.
                        type: string
                        x-kubernetes-validations:
                        - rule: self.matches(r'^([0-9]{1,6}(\.[0-9]{1,3})?)(Ki|Mi|Gi|Ti|k|M|G|T)$')
                          message: write a size as Kubernetes does, such as 512Mi or 20Gi
                        maxLength: 32
                      gpuFraction:
                        default: 0.05
                        description: The share of the GPU's free memory for the adapters of running requests.
                          It is raised to hold one of the highest rank.
                        minimum: 0
                        exclusiveMinimum: true
                        maximum: 0.9
                        type: number
                    type: object
                    description: 'For `tensorrt-llm`: where an engine keeps runtime adapters. One that
                      it has evicted is sent to it again with the next request.'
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
                description: What one loaded revision takes of a pod's budget, with all its instances,
                  such as `7Gi`. The default is 1.5 times the model's files for each instance.
                x-kubernetes-validations:
                - rule: self.matches(r'^([0-9]{1,6}(\.[0-9]{1,3})?)(Ki|Mi|Gi|Ti|k|M|G|T)$')
                  message: write a size as Kubernetes does, such as 512Mi or 20Gi
                maxLength: 32
              rollout:
                description: The defaults of its adapters' rollouts.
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
                          description: Switch this many replicas in all, such as `1` or `25%`.
                        pause:
                          properties:
                            duration:
                              minLength: 2
                              type: string
                              description: How long to wait. Without it, the rollout waits to be promoted.
                              x-kubernetes-validations:
                              - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                                message: write a duration in whole hours, minutes and seconds, such as
                                  5m or 1h30m
                              maxLength: 32
                          type: object
                          description: 'Wait for a time, or with `pause: {}` for promotion.'
                        analysis:
                          properties:
                            duration:
                              default: 2m
                              description: The shortest time to measure for. A clear rise in errors fails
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
                              description: With fewer requests to either revision, the result is inconclusive
                                and measuring goes on.
                              maximum: 1000000000
                              minimum: 1
                              type: integer
                            maxErrorRateIncrease:
                              default: 0.01
                              description: 'How far the share of failed requests may exceed the old revision''s:
                                0.01 is one point.'
                              maximum: 1
                              minimum: 0
                              type: number
                            maxLatencyRatio:
                              default: 1.5
                              description: The most that the mean latency may be, as a multiple of the
                                old revision's.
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
                    description: The stages of an update. After the last, or with none, all replicas switch.
                      A first revision and a rollback skip them.
                  deadline:
                    minLength: 2
                    type: string
                    description: How long a step may go on beyond its own duration before every replica
                      is put back. Builds and pauses do not count. The default is 1h.
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                      message: write a duration in whole hours, minutes and seconds, such as 5m or 1h30m
                    maxLength: 32
                  rollbackWindow:
                    minLength: 2
                    type: string
                    description: How long the previous revision stays loaded, so that going back to it
                      takes no load. The default is 5m.
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                      message: write a duration in whole hours, minutes and seconds, such as 5m or 1h30m
                    maxLength: 32
                  allowInterfaceChange:
                    type: boolean
                    description: Consent to a revision with other inputs or outputs, or a smaller largest
                      batch.
                  allowDowntime:
                    type: boolean
                    description: Consent to unloading the only replica first, where old and new do not
                      fit side by side.
                  drainQuietPeriod:
                    minLength: 2
                    type: string
                    description: A replica that has left the traffic is unloaded once it has had no request
                      for this long. The default is 10s.
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                      message: write a duration in whole hours, minutes and seconds, such as 5m or 1h30m
                    maxLength: 32
                  drainTimeout:
                    minLength: 2
                    type: string
                    description: The longest wait for that. Clients that still hold a connection then
                      get errors. The default is 5m.
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                      message: write a duration in whole hours, minutes and seconds, such as 5m or 1h30m
                    maxLength: 32
                type: object
              loadAllAtOnce:
                default: false
                description: Load a revision on all replicas together. That saves one load's time, but
                  a model that crashes Triton, as for lack of memory, then crashes them all. By default
                  one goes first.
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
                      description: Credentials. For hf://, the key `HF_TOKEN` or `token`. For s3://, `AWS_ACCESS_KEY_ID`,
                        `AWS_SECRET_ACCESS_KEY` and optionally `AWS_SESSION_TOKEN`. For https:// and oci://,
                        `token`, or `username` and `password`. Without it, s3:// is read as the pool's
                        store is, and the others anonymously.
                    endpoint:
                      maxLength: 253
                      pattern: ^https?://[-A-Za-z0-9._:\[\]]+/?$
                      type: string
                      description: The S3 or Hugging Face server, where it is not the store's or the public
                        one.
                    region:
                      maxLength: 63
                      pattern: ^[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?$
                      type: string
                      description: The S3 region, where it is not the store's.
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
                description: The only places that adapters may come from; the longest matching prefix
                  gives the credentials. The default is the pool's `allowedSources`.
              build:
                properties:
                  serviceAccountName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: The service account of the Jobs, for a cloud identity. They get no API
                      token.
                  resources:
                    properties:
                      requests:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: As in a container. The default is 500m of CPU, and the memory and
                          ephemeral-storage that each Job needs for a base of this size.
                        type: object
                      limits:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        default: {}
                        description: As in a container. A TensorRT build gets one `nvidia.com/gpu`, unless
                          another `nvidia.com/` resource is named here.
                        type: object
                    type: object
                    description: For all Jobs, in place of what they would ask for. Only exports and builds
                      get devices.
                  tolerations:
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    maxItems: 32
                    type: array
                    description: For all Jobs. A TensorRT build tolerates the taint `nvidia.com/gpu` anyway.
                  podTemplate:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: A pod's `metadata` and `spec`, merged into every Job's. Its container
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
                    description: Keeps bases and exports between Jobs, so that each is downloaded once.
                  queueName:
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: The Kueue LocalQueue of the build Jobs.
                  maxParallel:
                    default: 4
                    description: The most build Jobs of this base at a time, and apart from them the most
                      inspect Jobs.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  maxFailures:
                    default: 3
                    description: Rebuilds halt once this many adapters have failed theirs, unless more
                      have succeeded.
                    maximum: 100000
                    minimum: 1
                    type: integer
                  timeout:
                    default: 4h
                    description: The limit for one try of a Job. It counts from when the pod is on a node.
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
                description: How the Jobs run.
            required:
            - pool
            - source
            type: object
            description: What to build, how, and with whose credentials.
            x-kubernetes-validations:
            - message: a preferred batch size exceeds engine.maxBatchSize
              rule: self.serving.dynamicBatching.preferredBatchSizes.all(n, n <= self.engine.maxBatchSize)
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63 && !self.metadata.name.contains('.')
          message: the name must have at most 63 characters and no dot
