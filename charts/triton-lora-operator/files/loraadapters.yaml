# Generated from the models by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: loraadapters.triton-lora.dev
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: triton-lora.dev
  scope: Namespaced
  names:
    kind: LoraAdapter
    plural: loraadapters
    singular: loraadapter
    categories:
    - triton-lora
    shortNames:
    - lora
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.readyReplicas
    additionalPrinterColumns:
    - name: Base
      type: string
      jsonPath: .spec.baseModel
      priority: 0
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      priority: 0
    - name: Phase
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 0
    - name: Serving
      type: string
      jsonPath: .status.serving
      priority: 0
    - name: Target
      type: string
      jsonPath: .status.target
      priority: 0
    - name: Pods
      type: string
      jsonPath: .status.pods
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Digest
      type: string
      jsonPath: .status.history[0].recipe.adapter
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A LoRA adapter, served on Triton as a model with this object's name.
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
              serving:
                type: string
                description: The id of the last revision whose rollout completed.
              target:
                type: string
                description: The id of the revision that the spec asks for, once the source is resolved.
              taskId:
                type: integer
                description: The `lora_task_id` of the serving revision, for a language model's runtime
                  adapter.
              pods:
                type: string
                description: Replicas that run the serving revision, out of all that should.
              readyReplicas:
                type: integer
                description: The number of replicas that serve any revision.
              service:
                type: string
                description: The name of the adapter's own Service, which routes to the replicas that
                  serve it.
              placement:
                items:
                  type: string
                type: array
                description: The pods that were chosen for `spec.replicas`.
              pool:
                type: string
                description: The TritonPool on which the adapter is loaded.
              store:
                type: string
                description: The store that holds the revisions in `history`.
              attempt:
                type: string
                description: Identifies the current attempt. A change of the spec, the base or the retry
                  annotation starts a new attempt, which clears earlier failures.
              secrets:
                type: string
                description: Identifies the versions of the Jobs' Secrets when this attempt began. If
                  access was denied, a change of one starts a new attempt.
              acknowledged:
                properties:
                  promote:
                    type: string
                    description: The last value of the promote annotation that the operator acted on.
                  abort:
                    type: string
                    description: The last value of the abort annotation that the operator acted on.
                  retry:
                    type: string
                    description: The last value of the retry annotation that the operator acted on.
                  spec:
                    type: string
                    description: Fingerprint of the spec, leaving out `replicas`, `suspend` and `deletionPolicy`.
                  edits:
                    default: 0
                    description: The number of retries and of changes to the spec's fingerprint.
                    type: integer
                type: object
                default:
                  edits: 0
                description: The commands and spec edits that the operator has already acted on.
              wave:
                type: string
                description: Identifies the latest change to the base or its builders that this adapter
                  has seen. Adapters with the same value rebuild as one wave.
              failure:
                properties:
                  reason:
                    description: The cause as one CamelCase word.
                    type: string
                  message:
                    description: The cause and the fix.
                    type: string
                required: &id002
                - reason
                - message
                type: object
                description: Why the current attempt has stopped.
              rejection:
                properties:
                  reason:
                    description: The cause as one CamelCase word.
                    type: string
                  message:
                    description: The cause and the fix.
                    type: string
                  revision:
                    description: The id of the revision that was rolled back.
                    type: string
                  request:
                    description: Fingerprint of the settings that produced the rejected revision.
                    type: string
                  adapterDigest:
                    type: string
                    description: Digest of the rejected adapter files. Other revisions with these files
                      are blocked too.
                  rules:
                    type: integer
                    description: The version of the inspection rules that checked the rejected revision.
                  adapterSource:
                    type: string
                    description: The address that the rejected files came from.
                  changes:
                    additionalProperties:
                      type: string
                    type: object
                    description: The settings that the rejected revision changed, with their new values.
                      Set if the same files were already serving. Only revisions that keep one of these
                      values are then blocked.
                required: &id001
                - reason
                - message
                - revision
                - request
                type: object
                description: The latest rollout that was aborted or failed a step. Its revision is blocked
                  until a retry, or until the spec asks for another revision and that one serves.
              earlierRejections:
                items:
                  properties:
                    reason:
                      description: The cause as one CamelCase word.
                      type: string
                    message:
                      description: The cause and the fix.
                      type: string
                    revision:
                      description: The id of the revision that was rolled back.
                      type: string
                    request:
                      description: Fingerprint of the settings that produced the rejected revision.
                      type: string
                    adapterDigest:
                      type: string
                      description: Digest of the rejected adapter files. Other revisions with these files
                        are blocked too.
                    rules:
                      type: integer
                      description: The version of the inspection rules that checked the rejected revision.
                    adapterSource:
                      type: string
                      description: The address that the rejected files came from.
                    changes:
                      additionalProperties:
                        type: string
                      type: object
                      description: The settings that the rejected revision changed, with their new values.
                        Set if the same files were already serving. Only revisions that keep one of these
                        values are then blocked.
                  required: *id001
                  type: object
                type: array
                description: Earlier rejections that still block their revisions, newest first.
              resolvedAt:
                format: date-time
                type: string
                description: When the source was last checked.
              sourceFailure:
                properties:
                  reason:
                    description: The cause as one CamelCase word.
                    type: string
                  message:
                    description: The cause and the fix.
                    type: string
                required: *id002
                type: object
                description: Why the last check of a source with an `interval` failed.
              background:
                properties:
                  reason:
                    description: The cause as one CamelCase word.
                    type: string
                  message:
                    description: The cause and the fix.
                    type: string
                required: *id002
                type: object
                description: Why work for new pods or for the pool's `prebuildFor` is unfinished or has
                  failed.
              lost:
                properties:
                  reason:
                    description: The cause as one CamelCase word.
                    type: string
                  message:
                    description: The cause and the fix.
                    type: string
                  paths:
                    description: What was last found missing, relative to the store.
                    items:
                      type: string
                    type: array
                  stalled:
                    type: boolean
                    description: True if it cannot be brought back without a person.
                required:
                - reason
                - message
                - paths
                type: object
                description: Set while files that the store has lost are fetched and built again.
              candidate:
                properties:
                  id:
                    description: 'The revision''s id: a short digest of its recipe, serving settings and
                      samples.'
                    type: string
                  request:
                    description: Fingerprint of the settings that produced this revision. A spec with
                      the same fingerprint reuses the revision without a Job.
                    type: string
                  source:
                    description: The source address from the spec. A query string is replaced by its digest.
                    type: string
                  resolved:
                    description: The source address, pinned to a commit if the scheme has commits.
                    type: string
                  pins:
                    additionalProperties:
                      type: string
                    type: object
                    description: The addresses of the stack and the samples, pinned to a commit, by the
                      files' digest.
                  origin:
                    description: The spec fields that produced this revision, kept for rollbacks.
                    properties:
                      baseModel:
                        description: The name of the BaseModel.
                        type: string
                      source:
                        properties:
                          uri:
                            description: 'The address of a folder, a weights file, a `.zip` or a `.tar.gz`:
                              `hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`,
                              `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`. A branch, tag
                              or prefix is resolved once and pinned in status. Trailing spaces are ignored.'
                            maxLength: 1024
                            pattern: ^(hf|s3|https|pvc|oci)://.+$
                            type: string
                          digest:
                            pattern: ^sha256:[0-9a-f]{64}$
                            type: string
                            description: The digest that the files must have, as status and `triton-lora
                              inspect` show it.
                        required: &id003
                        - uri
                        type: object
                        description: The adapter's source, as the spec gave it.
                      samples:
                        properties:
                          uri:
                            description: 'The address of a folder, a weights file, a `.zip` or a `.tar.gz`:
                              `hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`,
                              `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`. A branch, tag
                              or prefix is resolved once and pinned in status. Trailing spaces are ignored.'
                            maxLength: 1024
                            pattern: ^(hf|s3|https|pvc|oci)://.+$
                            type: string
                          digest:
                            pattern: ^sha256:[0-9a-f]{64}$
                            type: string
                            description: The digest that the files must have, as status and `triton-lora
                              inspect` show it.
                          tolerance:
                            default: 0.02
                            description: How far an output may differ from the sample, as a share of its
                              magnitude, on top of rounding noise. For generated text, the share of samples
                              that may differ.
                            minimum: 0
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                        required: &id005
                        - uri
                        type: object
                        description: The samples' source, as the spec gave it.
                      stack:
                        items:
                          properties:
                            uri:
                              description: 'The address of a folder, a weights file, a `.zip` or a `.tar.gz`:
                                `hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`,
                                `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`. A branch, tag
                                or prefix is resolved once and pinned in status. Trailing spaces are ignored.'
                              maxLength: 1024
                              pattern: ^(hf|s3|https|pvc|oci)://.+$
                              type: string
                            digest:
                              pattern: ^sha256:[0-9a-f]{64}$
                              type: string
                              description: The digest that the files must have, as status and `triton-lora
                                inspect` show it.
                          required: *id003
                          type: object
                        type: array
                        description: The sources of the stack, as the spec gave them.
                    required: &id006
                    - baseModel
                    - source
                    type: object
                  recipe:
                    properties:
                      base:
                        description: Digest of the base model's files.
                        type: string
                      adapter:
                        description: Digest of the adapter's files.
                        type: string
                      options:
                        properties:
                          scale:
                            default: 1.0
                            description: The adapter's strength. At 1, it is applied as it was trained.
                            maximum: 100
                            minimum: -100
                            type: number
                          alpha:
                            minimum: 0
                            exclusiveMinimum: true
                            maximum: 65536
                            type: number
                            description: The LoRA alpha used in training, for a file that does not record
                              it. For diffusion adapters, the default is the rank.
                          skipComponents:
                            items:
                              enum: &id004
                              - unet
                              - transformer
                              - text_encoder
                              - text_encoder_2
                              - text_encoder_3
                              type: string
                            maxItems: 5
                            type: array
                            description: Parts of a diffusion adapter to leave out, such as `text_encoder`
                              when the base is a UNet.
                        type: object
                        description: How the adapter is merged.
                      fit:
                        description: What the adapter requires of the model's graph.
                        properties:
                          task:
                            description: The task that the model is built for.
                            enum: &id007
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
                          definition:
                            type: integer
                            description: The version of the task's definition. An operator release that
                              corrects the task raises it.
                          graph:
                            additionalProperties:
                              type: integer
                            default: {}
                            description: Config values that the adapter changes and that shape the graph,
                              such as `num_labels`.
                            type: object
                          settings:
                            type: string
                            description: Other config values that training changed, such as the rope scaling,
                              as a JSON object.
                          sentence:
                            properties:
                              pooling:
                                description: The pooling modes. Their results are concatenated.
                                items:
                                  enum: &id008
                                  - cls
                                  - max
                                  - mean
                                  - mean_sqrt_len_tokens
                                  - weightedmean
                                  - lasttoken
                                  type: string
                                type: array
                              layers:
                                description: The layers that follow the pooling, in order.
                                items:
                                  properties:
                                    kind:
                                      description: The module's class in sentence-transformers.
                                      enum: &id009
                                      - Dense
                                      - LayerNorm
                                      - Normalize
                                      type: string
                                    inputs:
                                      maximum: 65536
                                      minimum: 1
                                      type: integer
                                      description: The layer's input width.
                                    outputs:
                                      maximum: 65536
                                      minimum: 1
                                      type: integer
                                      description: The layer's output width.
                                    bias:
                                      type: boolean
                                      description: Whether a Dense layer has a bias.
                                    activation:
                                      enum: &id010
                                      - Identity
                                      - Tanh
                                      - ReLU
                                      - LeakyReLU
                                      - ELU
                                      - GELU
                                      - SiLU
                                      - Sigmoid
                                      - Softplus
                                      - Mish
                                      type: string
                                      description: A Dense layer's activation, as torch names it.
                                    residual:
                                      type: boolean
                                      description: Whether a Dense layer adds its input to its output.
                                    baseFolder:
                                      type: string
                                      description: The base's folder with the layer's weights. Absent
                                        if they come from the adapter.
                                  required: &id011
                                  - kind
                                  type: object
                                type: array
                              truncateDim:
                                maximum: 65536
                                minimum: 1
                                type: integer
                                description: The width that the embedding is truncated to.
                            required: &id012
                            - pooling
                            - layers
                            type: object
                            description: What sentence-transformers runs after the transformer, as modules.json
                              lists it.
                          prebuilt:
                            properties:
                              precision:
                                description: The type of the engine's weights.
                                enum: &id013
                                - fp32
                                - fp16
                                - bf16
                                type: string
                              tensorParallelism:
                                description: How many GPUs the engine is split across.
                                type: integer
                            required: &id014
                            - precision
                            - tensorParallelism
                            type: object
                            description: Set if the base is a prebuilt engine. These values then override
                              the engine settings.
                          quantised:
                            type: boolean
                            description: True if the base's weights are quantised, so that samples take
                              the place of probes.
                        required: &id015
                        - task
                        type: object
                      engine:
                        properties:
                          backend:
                            enum: &id016
                            - tensorrt
                            - onnxruntime
                            - tensorrt-llm
                            - vllm
                            type: string
                            description: The Triton backend to build for. The default is the operator's
                              `defaultBackend`.
                          precision:
                            enum: &id017
                            - fp32
                            - fp16
                            - bf16
                            type: string
                            description: The type of the weights and the arithmetic. Floating-point inputs
                              and outputs stay FP32. The default is `fp32`. For `tensorrt-llm` and `vllm`
                              it is `bf16` for a bf16 base and `fp16` for any other. `tensorrt-llm` refuses
                              `fp32`, and so does `vllm` for runtime adapters on a GPU.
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
                            description: The sequence length that TensorRT tunes for. The default is 128,
                              or the nearest allowed length.
                          maxSequenceLength:
                            maximum: 1048576
                            minimum: 2
                            type: integer
                            description: The most tokens in a text input. The default is the model's own
                              limit, up to 1024. For `tensorrt-llm` and `vllm` it counts the prompt and
                              the answer, and the default goes up to 4096.
                          textPairs:
                            type: boolean
                            description: Whether a separator token in the input starts the second text
                              of a pair, for models with segments such as BERT. The default is true, except
                              for sentence-transformers embedding models. Set it to false if training
                              joined the texts into one string.
                          minImageSize:
                            maximum: 8192
                            minimum: 64
                            type: integer
                            description: The shortest side, in pixels, of a diffusion model's image. The
                              default is 64.
                          optImageSize:
                            maximum: 8192
                            minimum: 64
                            type: integer
                            description: The image side, in pixels, that TensorRT tunes for. The default
                              is the model's training size.
                          maxImageSize:
                            maximum: 8192
                            minimum: 128
                            type: integer
                            description: The longest side, in pixels, of a diffusion model's image. The
                              default is its training size.
                          maxNumTokens:
                            maximum: 1048576
                            minimum: 1
                            type: integer
                            description: 'For `tensorrt-llm` and `vllm`: the most tokens in one step,
                              over all requests. The default is 8192, or for `tensorrt-llm` the `maxSequenceLength`
                              if that is more.'
                          tensorParallelism:
                            maximum: 16
                            minimum: 1
                            type: integer
                            description: 'For `tensorrt-llm` and `vllm`: how many of a pod''s GPUs the
                              model is split across. The default is 1.'
                          lora:
                            properties:
                              maxRank:
                                default: 64
                                description: The highest rank that a runtime adapter may have. The ranks
                                  of a stack add up.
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
                                description: The modules that runtime adapters may change, each by the
                                  end of its name as in PEFT, such as `q_proj`. `[all]` takes every linear
                                  and convolution layer. The default is the layers that trainers adapt
                                  by default.
                            type: object
                            description: The ranks and modules that the shared engine accepts from runtime
                              adapters.
                        type: object
                        description: The engine settings, with the backend filled in.
                      mode:
                        enum:
                        - Runtime
                        type: string
                        description: '`Runtime` if a shared engine applies the adapter per request. Absent
                          for a merged adapter.'
                      stack:
                        items:
                          properties:
                            adapter:
                              description: Digest of this adapter's files.
                              type: string
                            options:
                              properties:
                                scale:
                                  default: 1.0
                                  description: The adapter's strength. At 1, it is applied as it was trained.
                                  maximum: 100
                                  minimum: -100
                                  type: number
                                alpha:
                                  minimum: 0
                                  exclusiveMinimum: true
                                  maximum: 65536
                                  type: number
                                  description: The LoRA alpha used in training, for a file that does not
                                    record it. For diffusion adapters, the default is the rank.
                                skipComponents:
                                  items:
                                    enum: *id004
                                    type: string
                                  maxItems: 5
                                  type: array
                                  description: Parts of a diffusion adapter to leave out, such as `text_encoder`
                                    when the base is a UNet.
                              type: object
                              description: How this adapter is applied.
                          required: &id018
                          - adapter
                          - options
                          type: object
                        type: array
                        description: Further adapters that are added to the first.
                      scalePerRequest:
                        type: boolean
                        description: True if the model takes the input `lora_scale`.
                    required: &id019
                    - base
                    - adapter
                    - options
                    - fit
                    - engine
                    type: object
                    description: Everything that determines the model's bytes.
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
                            default: &id020 []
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
                          preferredBatchSizes: &id021 []
                        description: How requests are joined into batches.
                      kvCacheTokens:
                        maximum: 2147483647
                        minimum: 64
                        type: integer
                        description: 'For language models: how many tokens an engine''s key-value cache
                          holds. The default is `maxBatchSize` times `maxSequenceLength`.'
                      loraCache:
                        properties:
                          hostMemory:
                            default: 1Gi
                            description: 'For `tensorrt-llm`: host memory for cached adapters. It is raised
                              if it cannot hold one adapter of `engine.lora.maxRank`.'
                            pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?)(Ki|Mi|Gi|Ti|k|M|G|T)$
                            type: string
                          gpuFraction:
                            default: 0.05
                            description: 'For `tensorrt-llm`: the share of free GPU memory that holds
                              the adapters of running requests. It is raised if it cannot hold one adapter
                              of `engine.lora.maxRank`.'
                            minimum: 0
                            exclusiveMinimum: true
                            maximum: 0.9
                            type: number
                          maxAdapters:
                            maximum: 256
                            minimum: 1
                            type: integer
                            description: 'For `vllm`: how many adapters the engine holds at once. Each
                              reserves the GPU memory of an adapter of `engine.lora.maxRank`. The default
                              is `engine.maxBatchSize`, up to 16.'
                        type: object
                        description: 'For language models: the engine''s cache of runtime adapters. An
                          evicted adapter is sent to the engine again with its next request.'
                    type: object
                    default:
                      instances: 1
                      dynamicBatching:
                        enabled: true
                        maxQueueDelayMicroseconds: 0
                        preferredBatchSizes: &id022 []
                    description: The settings with which Triton runs the model.
                  samples:
                    properties:
                      digest:
                        description: Digest of the samples file.
                        type: string
                      key:
                        description: Store key of the requests that were made from the file.
                        type: string
                      tolerance:
                        description: The `samples.tolerance` that applies to this revision.
                        minimum: 0
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                    required: &id023
                    - digest
                    - key
                    - tolerance
                    type: object
                    description: The samples that this revision must reproduce.
                  rules:
                    type: integer
                    description: The version of the inspection rules that checked this revision. If an
                      operator upgrade raises the version, the revision is inspected again.
                  completedFrom:
                    type: string
                    description: The adapter's digest under an earlier operator release, which read fewer
                      of its files.
                  unconfirmed:
                    type: boolean
                    description: True if the source could not be checked for files that an earlier operator
                      release skipped. A retry or an edit checks again.
                  notes:
                    default: &id024 []
                    description: Assumptions that were made when the adapter was merged.
                    items:
                      type: string
                    type: array
                  builds:
                    default: &id025 []
                    description: One build for each target, which is a GPU type with a Triton image.
                    items:
                      properties:
                        target:
                          description: The GPU type and Triton image that this build is for.
                          properties:
                            image:
                              description: The image of the Triton container.
                              type: string
                            gpu:
                              type: string
                              description: The GPU type, if it is known.
                            tensorrt:
                              type: string
                              description: The image's TensorRT version, if the pool's `builders` state
                                it.
                            runtime:
                              enum: &id026
                              - tensorrt-rtx
                              - stand-in
                              type: string
                              description: Set if the engine was built by TensorRT-RTX instead of TensorRT,
                                or by the sandbox's stand-in instead of TensorRT-LLM.
                            llmapi:
                              type: boolean
                              description: True if the pool's `builders` ask for `llmapi`, which serves
                                the merged checkpoint.
                          required: &id027
                          - image
                          type: object
                        model:
                          type: string
                          description: The name of the Triton model that serves this build.
                        upload:
                          type: string
                          description: The id of the upload in the store that holds the model's files.
                        failure:
                          properties:
                            reason:
                              description: The cause as one CamelCase word.
                              type: string
                            message:
                              description: The cause and the fix.
                              type: string
                          required: *id002
                          type: object
                          description: Why the build failed.
                        inconclusive:
                          type: boolean
                          description: True if the adapter's effect is too small for the probes to tell
                            it from rounding noise.
                        log:
                          type: string
                          description: Where the build Job's log is in the store.
                        size:
                          type: integer
                          description: The size of the model's files, in bytes.
                        deviceMemory:
                          properties:
                            activations:
                              description: The bytes that TensorRT reserves for each instance, at the
                                engine's largest shapes.
                              type: integer
                            buffers:
                              description: The bytes of the largest inputs and outputs, which Triton reserves
                                for each instance.
                              type: integer
                          required: &id028
                          - activations
                          - buffers
                          type: object
                          description: 'For `tensorrt` and for factors: the GPU memory that the model
                            needs on top of its files, as found by the build.'
                        tensors:
                          items:
                            type: string
                          type: array
                          description: The model's inputs and outputs, with their types and shapes.
                        labels:
                          type: string
                          description: A classifier's labels, in order. A long list is truncated and given
                            a digest.
                        engine:
                          properties:
                            model:
                              description: The name of the Triton model that runs the engine.
                              type: string
                            upload:
                              description: The id of the upload in the store that holds the engine's files.
                              type: string
                            memory:
                              description: Estimated bytes that the engine uses on each of its GPUs.
                              type: integer
                          required: &id029
                          - model
                          - upload
                          - memory
                          type: object
                          description: 'For runtime adapters and language models: the engine that this
                            model sends its requests to.'
                        taskId:
                          type: integer
                          description: 'For a language model''s runtime adapter: its id in the engine''s
                            cache, derived from a digest of its packed weights.'
                        lost:
                          type: boolean
                          description: True if the store has lost the model's files. It serves where it
                            is loaded, until its replacement is built.
                      required: &id030
                      - target
                      type: object
                    type: array
                  servingSince:
                    format: date-time
                    type: string
                    description: When the latest rollout of this revision completed.
                  undone:
                    type: boolean
                    description: True if the adapter was rolled back from this revision. Applying it again
                      then runs the rollout steps.
                required: &id031
                - id
                - request
                - source
                - resolved
                - recipe
                type: object
                description: The revision that is being built or rolled out.
              progress:
                properties:
                  steps:
                    default: []
                    description: The steps that apply to this rollout.
                    items:
                      properties:
                        replicas:
                          maxLength: 4
                          pattern: ^([1-9][0-9]?|100)%$
                          x-kubernetes-int-or-string: true
                          x-kubernetes-validations: &id032
                          - message: give a count from 1, or a share from 1% to 100%
                            rule: type(self) != int || self >= 1
                          description: How many replicas run the new revision after this step, such as
                            `1` or `25%`.
                        pause:
                          properties:
                            duration:
                              minLength: 2
                              pattern: ^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$
                              type: string
                              description: How long to wait. Without it, the rollout waits until it is
                                promoted.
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
                              pattern: ^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$
                              type: string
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
                      x-kubernetes-validations: &id033
                      - message: a step has exactly one of replicas, pause and analysis
                        rule: '[has(self.replicas), has(self.pause), has(self.analysis)].exists_one(is,
                          is)'
                    maxItems: 20
                    type: array
                  passed:
                    default: 0
                    description: How many steps are done.
                    type: integer
                  since:
                    format: date-time
                    type: string
                    description: When the current step began. Absent while the rollout cannot start or
                      is suspended.
                  canaries:
                    default: []
                    description: The replicas that the steps so far have chosen to run the new revision.
                    items:
                      properties:
                        pod:
                          description: The pod's name.
                          type: string
                        incarnation:
                          description: The pod's uid and restart count when it was chosen.
                          type: string
                        before:
                          description: The old revision's requests on this pod before it became a canary.
                          properties:
                            succeeded:
                              default: 0
                              description: The number of successful requests.
                              type: integer
                            failed:
                              default: 0
                              description: The number of failed requests.
                              type: integer
                            microseconds:
                              default: 0
                              description: The total time of the successful requests.
                              type: integer
                          type: object
                          default:
                            succeeded: 0
                            failed: 0
                            microseconds: 0
                      required:
                      - pod
                      - incarnation
                      type: object
                    type: array
                  measurement:
                    properties:
                      new:
                        description: The canaries' requests during this step.
                        properties:
                          succeeded:
                            default: 0
                            description: The number of successful requests.
                            type: integer
                          failed:
                            default: 0
                            description: The number of failed requests.
                            type: integer
                          microseconds:
                            default: 0
                            description: The total time of the successful requests.
                            type: integer
                        type: object
                        default:
                          succeeded: 0
                          failed: 0
                          microseconds: 0
                      old:
                        description: 'The baseline: the requests to the old revision that the canaries
                          are compared with.'
                        properties:
                          succeeded:
                            default: 0
                            description: The number of successful requests.
                            type: integer
                          failed:
                            default: 0
                            description: The number of failed requests.
                            type: integer
                          microseconds:
                            default: 0
                            description: The total time of the successful requests.
                            type: integer
                        type: object
                        default:
                          succeeded: 0
                          failed: 0
                          microseconds: 0
                      readings:
                        default: []
                        description: Each pod's request counters at the start of the step.
                        items:
                          properties:
                            incarnation:
                              description: The pod's uid and restart count.
                              type: string
                            counters:
                              properties:
                                front:
                                  description: Requests to the alias, the model with the adapter's name,
                                    since its last switch.
                                  properties:
                                    succeeded:
                                      default: 0
                                      description: The number of successful requests.
                                      type: integer
                                    failed:
                                      default: 0
                                      description: The number of failed requests.
                                      type: integer
                                    microseconds:
                                      default: 0
                                      description: The total time of the successful requests.
                                      type: integer
                                  type: object
                                  default:
                                    succeeded: 0
                                    failed: 0
                                    microseconds: 0
                                reached:
                                  default: 0
                                  description: The number of requests that reached the revision behind
                                    the alias.
                                  type: integer
                                revision:
                                  description: Those requests in detail. They include the ones that call
                                    the revision by its own name.
                                  properties:
                                    succeeded:
                                      default: 0
                                      description: The number of successful requests.
                                      type: integer
                                    failed:
                                      default: 0
                                      description: The number of failed requests.
                                      type: integer
                                    microseconds:
                                      default: 0
                                      description: The total time of the successful requests.
                                      type: integer
                                  type: object
                              type: object
                              description: The pod's request counters when this step first read them.
                          required:
                          - incarnation
                          - counters
                          type: object
                        type: array
                    type: object
                    description: The figures of the latest analysis. They stay until the next analysis
                      begins.
                type: object
                description: The progress of the candidate's rollout.
              history:
                default: []
                description: Revisions that have served, newest first.
                items:
                  properties:
                    id:
                      description: 'The revision''s id: a short digest of its recipe, serving settings
                        and samples.'
                      type: string
                    request:
                      description: Fingerprint of the settings that produced this revision. A spec with
                        the same fingerprint reuses the revision without a Job.
                      type: string
                    source:
                      description: The source address from the spec. A query string is replaced by its
                        digest.
                      type: string
                    resolved:
                      description: The source address, pinned to a commit if the scheme has commits.
                      type: string
                    pins:
                      additionalProperties:
                        type: string
                      type: object
                      description: The addresses of the stack and the samples, pinned to a commit, by
                        the files' digest.
                    origin:
                      description: The spec fields that produced this revision, kept for rollbacks.
                      properties:
                        baseModel:
                          description: The name of the BaseModel.
                          type: string
                        source:
                          properties:
                            uri:
                              description: 'The address of a folder, a weights file, a `.zip` or a `.tar.gz`:
                                `hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`,
                                `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`. A branch, tag
                                or prefix is resolved once and pinned in status. Trailing spaces are ignored.'
                              maxLength: 1024
                              pattern: ^(hf|s3|https|pvc|oci)://.+$
                              type: string
                            digest:
                              pattern: ^sha256:[0-9a-f]{64}$
                              type: string
                              description: The digest that the files must have, as status and `triton-lora
                                inspect` show it.
                          required: *id003
                          type: object
                          description: The adapter's source, as the spec gave it.
                        samples:
                          properties:
                            uri:
                              description: 'The address of a folder, a weights file, a `.zip` or a `.tar.gz`:
                                `hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`,
                                `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`. A branch, tag
                                or prefix is resolved once and pinned in status. Trailing spaces are ignored.'
                              maxLength: 1024
                              pattern: ^(hf|s3|https|pvc|oci)://.+$
                              type: string
                            digest:
                              pattern: ^sha256:[0-9a-f]{64}$
                              type: string
                              description: The digest that the files must have, as status and `triton-lora
                                inspect` show it.
                            tolerance:
                              default: 0.02
                              description: How far an output may differ from the sample, as a share of
                                its magnitude, on top of rounding noise. For generated text, the share
                                of samples that may differ.
                              minimum: 0
                              exclusiveMinimum: true
                              maximum: 1
                              type: number
                          required: *id005
                          type: object
                          description: The samples' source, as the spec gave it.
                        stack:
                          items:
                            properties:
                              uri:
                                description: 'The address of a folder, a weights file, a `.zip` or a `.tar.gz`:
                                  `hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`,
                                  `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`. A branch,
                                  tag or prefix is resolved once and pinned in status. Trailing spaces
                                  are ignored.'
                                maxLength: 1024
                                pattern: ^(hf|s3|https|pvc|oci)://.+$
                                type: string
                              digest:
                                pattern: ^sha256:[0-9a-f]{64}$
                                type: string
                                description: The digest that the files must have, as status and `triton-lora
                                  inspect` show it.
                            required: *id003
                            type: object
                          type: array
                          description: The sources of the stack, as the spec gave them.
                      required: *id006
                      type: object
                    recipe:
                      properties:
                        base:
                          description: Digest of the base model's files.
                          type: string
                        adapter:
                          description: Digest of the adapter's files.
                          type: string
                        options:
                          properties:
                            scale:
                              default: 1.0
                              description: The adapter's strength. At 1, it is applied as it was trained.
                              maximum: 100
                              minimum: -100
                              type: number
                            alpha:
                              minimum: 0
                              exclusiveMinimum: true
                              maximum: 65536
                              type: number
                              description: The LoRA alpha used in training, for a file that does not record
                                it. For diffusion adapters, the default is the rank.
                            skipComponents:
                              items:
                                enum: *id004
                                type: string
                              maxItems: 5
                              type: array
                              description: Parts of a diffusion adapter to leave out, such as `text_encoder`
                                when the base is a UNet.
                          type: object
                          description: How the adapter is merged.
                        fit:
                          description: What the adapter requires of the model's graph.
                          properties:
                            task:
                              description: The task that the model is built for.
                              enum: *id007
                              type: string
                            definition:
                              type: integer
                              description: The version of the task's definition. An operator release that
                                corrects the task raises it.
                            graph:
                              additionalProperties:
                                type: integer
                              default: {}
                              description: Config values that the adapter changes and that shape the graph,
                                such as `num_labels`.
                              type: object
                            settings:
                              type: string
                              description: Other config values that training changed, such as the rope
                                scaling, as a JSON object.
                            sentence:
                              properties:
                                pooling:
                                  description: The pooling modes. Their results are concatenated.
                                  items:
                                    enum: *id008
                                    type: string
                                  type: array
                                layers:
                                  description: The layers that follow the pooling, in order.
                                  items:
                                    properties:
                                      kind:
                                        description: The module's class in sentence-transformers.
                                        enum: *id009
                                        type: string
                                      inputs:
                                        maximum: 65536
                                        minimum: 1
                                        type: integer
                                        description: The layer's input width.
                                      outputs:
                                        maximum: 65536
                                        minimum: 1
                                        type: integer
                                        description: The layer's output width.
                                      bias:
                                        type: boolean
                                        description: Whether a Dense layer has a bias.
                                      activation:
                                        enum: *id010
                                        type: string
                                        description: A Dense layer's activation, as torch names it.
                                      residual:
                                        type: boolean
                                        description: Whether a Dense layer adds its input to its output.
                                      baseFolder:
                                        type: string
                                        description: The base's folder with the layer's weights. Absent
                                          if they come from the adapter.
                                    required: *id011
                                    type: object
                                  type: array
                                truncateDim:
                                  maximum: 65536
                                  minimum: 1
                                  type: integer
                                  description: The width that the embedding is truncated to.
                              required: *id012
                              type: object
                              description: What sentence-transformers runs after the transformer, as modules.json
                                lists it.
                            prebuilt:
                              properties:
                                precision:
                                  description: The type of the engine's weights.
                                  enum: *id013
                                  type: string
                                tensorParallelism:
                                  description: How many GPUs the engine is split across.
                                  type: integer
                              required: *id014
                              type: object
                              description: Set if the base is a prebuilt engine. These values then override
                                the engine settings.
                            quantised:
                              type: boolean
                              description: True if the base's weights are quantised, so that samples take
                                the place of probes.
                          required: *id015
                          type: object
                        engine:
                          properties:
                            backend:
                              enum: *id016
                              type: string
                              description: The Triton backend to build for. The default is the operator's
                                `defaultBackend`.
                            precision:
                              enum: *id017
                              type: string
                              description: The type of the weights and the arithmetic. Floating-point
                                inputs and outputs stay FP32. The default is `fp32`. For `tensorrt-llm`
                                and `vllm` it is `bf16` for a bf16 base and `fp16` for any other. `tensorrt-llm`
                                refuses `fp32`, and so does `vllm` for runtime adapters on a GPU.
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
                              description: The sequence length that TensorRT tunes for. The default is
                                128, or the nearest allowed length.
                            maxSequenceLength:
                              maximum: 1048576
                              minimum: 2
                              type: integer
                              description: The most tokens in a text input. The default is the model's
                                own limit, up to 1024. For `tensorrt-llm` and `vllm` it counts the prompt
                                and the answer, and the default goes up to 4096.
                            textPairs:
                              type: boolean
                              description: Whether a separator token in the input starts the second text
                                of a pair, for models with segments such as BERT. The default is true,
                                except for sentence-transformers embedding models. Set it to false if
                                training joined the texts into one string.
                            minImageSize:
                              maximum: 8192
                              minimum: 64
                              type: integer
                              description: The shortest side, in pixels, of a diffusion model's image.
                                The default is 64.
                            optImageSize:
                              maximum: 8192
                              minimum: 64
                              type: integer
                              description: The image side, in pixels, that TensorRT tunes for. The default
                                is the model's training size.
                            maxImageSize:
                              maximum: 8192
                              minimum: 128
                              type: integer
                              description: The longest side, in pixels, of a diffusion model's image.
                                The default is its training size.
                            maxNumTokens:
                              maximum: 1048576
                              minimum: 1
                              type: integer
                              description: 'For `tensorrt-llm` and `vllm`: the most tokens in one step,
                                over all requests. The default is 8192, or for `tensorrt-llm` the `maxSequenceLength`
                                if that is more.'
                            tensorParallelism:
                              maximum: 16
                              minimum: 1
                              type: integer
                              description: 'For `tensorrt-llm` and `vllm`: how many of a pod''s GPUs the
                                model is split across. The default is 1.'
                            lora:
                              properties:
                                maxRank:
                                  default: 64
                                  description: The highest rank that a runtime adapter may have. The ranks
                                    of a stack add up.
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
                                  description: The modules that runtime adapters may change, each by the
                                    end of its name as in PEFT, such as `q_proj`. `[all]` takes every
                                    linear and convolution layer. The default is the layers that trainers
                                    adapt by default.
                              type: object
                              description: The ranks and modules that the shared engine accepts from runtime
                                adapters.
                          type: object
                          description: The engine settings, with the backend filled in.
                        mode:
                          enum:
                          - Runtime
                          type: string
                          description: '`Runtime` if a shared engine applies the adapter per request.
                            Absent for a merged adapter.'
                        stack:
                          items:
                            properties:
                              adapter:
                                description: Digest of this adapter's files.
                                type: string
                              options:
                                properties:
                                  scale:
                                    default: 1.0
                                    description: The adapter's strength. At 1, it is applied as it was
                                      trained.
                                    maximum: 100
                                    minimum: -100
                                    type: number
                                  alpha:
                                    minimum: 0
                                    exclusiveMinimum: true
                                    maximum: 65536
                                    type: number
                                    description: The LoRA alpha used in training, for a file that does
                                      not record it. For diffusion adapters, the default is the rank.
                                  skipComponents:
                                    items:
                                      enum: *id004
                                      type: string
                                    maxItems: 5
                                    type: array
                                    description: Parts of a diffusion adapter to leave out, such as `text_encoder`
                                      when the base is a UNet.
                                type: object
                                description: How this adapter is applied.
                            required: *id018
                            type: object
                          type: array
                          description: Further adapters that are added to the first.
                        scalePerRequest:
                          type: boolean
                          description: True if the model takes the input `lora_scale`.
                      required: *id019
                      type: object
                      description: Everything that determines the model's bytes.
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
                              default: *id020
                              description: Batch sizes that run as soon as they are reached. None may
                                exceed `engine.maxBatchSize`.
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
                            preferredBatchSizes: *id021
                          description: How requests are joined into batches.
                        kvCacheTokens:
                          maximum: 2147483647
                          minimum: 64
                          type: integer
                          description: 'For language models: how many tokens an engine''s key-value cache
                            holds. The default is `maxBatchSize` times `maxSequenceLength`.'
                        loraCache:
                          properties:
                            hostMemory:
                              default: 1Gi
                              description: 'For `tensorrt-llm`: host memory for cached adapters. It is
                                raised if it cannot hold one adapter of `engine.lora.maxRank`.'
                              pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?)(Ki|Mi|Gi|Ti|k|M|G|T)$
                              type: string
                            gpuFraction:
                              default: 0.05
                              description: 'For `tensorrt-llm`: the share of free GPU memory that holds
                                the adapters of running requests. It is raised if it cannot hold one adapter
                                of `engine.lora.maxRank`.'
                              minimum: 0
                              exclusiveMinimum: true
                              maximum: 0.9
                              type: number
                            maxAdapters:
                              maximum: 256
                              minimum: 1
                              type: integer
                              description: 'For `vllm`: how many adapters the engine holds at once. Each
                                reserves the GPU memory of an adapter of `engine.lora.maxRank`. The default
                                is `engine.maxBatchSize`, up to 16.'
                          type: object
                          description: 'For language models: the engine''s cache of runtime adapters.
                            An evicted adapter is sent to the engine again with its next request.'
                      type: object
                      default:
                        instances: 1
                        dynamicBatching:
                          enabled: true
                          maxQueueDelayMicroseconds: 0
                          preferredBatchSizes: *id022
                      description: The settings with which Triton runs the model.
                    samples:
                      properties:
                        digest:
                          description: Digest of the samples file.
                          type: string
                        key:
                          description: Store key of the requests that were made from the file.
                          type: string
                        tolerance:
                          description: The `samples.tolerance` that applies to this revision.
                          minimum: 0
                          exclusiveMinimum: true
                          maximum: 1
                          type: number
                      required: *id023
                      type: object
                      description: The samples that this revision must reproduce.
                    rules:
                      type: integer
                      description: The version of the inspection rules that checked this revision. If
                        an operator upgrade raises the version, the revision is inspected again.
                    completedFrom:
                      type: string
                      description: The adapter's digest under an earlier operator release, which read
                        fewer of its files.
                    unconfirmed:
                      type: boolean
                      description: True if the source could not be checked for files that an earlier operator
                        release skipped. A retry or an edit checks again.
                    notes:
                      default: *id024
                      description: Assumptions that were made when the adapter was merged.
                      items:
                        type: string
                      type: array
                    builds:
                      default: *id025
                      description: One build for each target, which is a GPU type with a Triton image.
                      items:
                        properties:
                          target:
                            description: The GPU type and Triton image that this build is for.
                            properties:
                              image:
                                description: The image of the Triton container.
                                type: string
                              gpu:
                                type: string
                                description: The GPU type, if it is known.
                              tensorrt:
                                type: string
                                description: The image's TensorRT version, if the pool's `builders` state
                                  it.
                              runtime:
                                enum: *id026
                                type: string
                                description: Set if the engine was built by TensorRT-RTX instead of TensorRT,
                                  or by the sandbox's stand-in instead of TensorRT-LLM.
                              llmapi:
                                type: boolean
                                description: True if the pool's `builders` ask for `llmapi`, which serves
                                  the merged checkpoint.
                            required: *id027
                            type: object
                          model:
                            type: string
                            description: The name of the Triton model that serves this build.
                          upload:
                            type: string
                            description: The id of the upload in the store that holds the model's files.
                          failure:
                            properties:
                              reason:
                                description: The cause as one CamelCase word.
                                type: string
                              message:
                                description: The cause and the fix.
                                type: string
                            required: *id002
                            type: object
                            description: Why the build failed.
                          inconclusive:
                            type: boolean
                            description: True if the adapter's effect is too small for the probes to tell
                              it from rounding noise.
                          log:
                            type: string
                            description: Where the build Job's log is in the store.
                          size:
                            type: integer
                            description: The size of the model's files, in bytes.
                          deviceMemory:
                            properties:
                              activations:
                                description: The bytes that TensorRT reserves for each instance, at the
                                  engine's largest shapes.
                                type: integer
                              buffers:
                                description: The bytes of the largest inputs and outputs, which Triton
                                  reserves for each instance.
                                type: integer
                            required: *id028
                            type: object
                            description: 'For `tensorrt` and for factors: the GPU memory that the model
                              needs on top of its files, as found by the build.'
                          tensors:
                            items:
                              type: string
                            type: array
                            description: The model's inputs and outputs, with their types and shapes.
                          labels:
                            type: string
                            description: A classifier's labels, in order. A long list is truncated and
                              given a digest.
                          engine:
                            properties:
                              model:
                                description: The name of the Triton model that runs the engine.
                                type: string
                              upload:
                                description: The id of the upload in the store that holds the engine's
                                  files.
                                type: string
                              memory:
                                description: Estimated bytes that the engine uses on each of its GPUs.
                                type: integer
                            required: *id029
                            type: object
                            description: 'For runtime adapters and language models: the engine that this
                              model sends its requests to.'
                          taskId:
                            type: integer
                            description: 'For a language model''s runtime adapter: its id in the engine''s
                              cache, derived from a digest of its packed weights.'
                          lost:
                            type: boolean
                            description: True if the store has lost the model's files. It serves where
                              it is loaded, until its replacement is built.
                        required: *id030
                        type: object
                      type: array
                    servingSince:
                      format: date-time
                      type: string
                      description: When the latest rollout of this revision completed.
                    undone:
                      type: boolean
                      description: True if the adapter was rolled back from this revision. Applying it
                        again then runs the rollout steps.
                  required: *id031
                  type: object
                type: array
              rollouts:
                default: []
                description: The latest rollouts with their outcomes, newest first.
                items:
                  properties:
                    revision:
                      description: The revision's id.
                      type: string
                    source:
                      description: The source address from the spec. A query string is replaced by its
                        digest.
                      type: string
                    digest:
                      description: Digest of the adapter's files.
                      type: string
                    rollback:
                      default: false
                      description: Whether the rollout returned to an earlier revision, and so skipped
                        the steps.
                      type: boolean
                    startedAt:
                      description: When the spec was first resolved to this revision.
                      format: date-time
                      type: string
                    endedAt:
                      format: date-time
                      type: string
                      description: When the rollout succeeded, failed, or was aborted or superseded.
                    outcome:
                      default: Progressing
                      description: How the rollout ended, or `Progressing` if it has not.
                      enum:
                      - Progressing
                      - Succeeded
                      - Failed
                      - Aborted
                      - Superseded
                      type: string
                    reason:
                      type: string
                      description: Why the rollout failed, as one CamelCase word.
                    message:
                      type: string
                      description: The start of the failure's message.
                  required:
                  - revision
                  - source
                  - digest
                  - startedAt
                  type: object
                type: array
              replicas:
                default: []
                description: The adapter's state on each running pod that has it or should have it.
                items:
                  properties:
                    pod:
                      description: The pod's name.
                      type: string
                    incarnation:
                      description: The pod's uid and restart count.
                      type: string
                    address:
                      description: The address of the pod's Triton, kept so that the adapter can be unloaded
                        after the pool is deleted.
                      type: string
                    state:
                      description: The adapter's state on this pod.
                      enum:
                      - Serving
                      - Loading
                      - AwaitingBuild
                      - NoRoom
                      - Draining
                      - Failed
                      - Unreachable
                      type: string
                    revision:
                      type: string
                      description: The revision that serves on this pod, as Triton reports it.
                    served:
                      items:
                        type: string
                      type: array
                      description: The loaded models that have served under the adapter's name on this
                        pod. Switching back to one of them does not need the store.
                    routed:
                      type: boolean
                      description: Whether the adapter's Service sends requests to this pod.
                    memory:
                      type: integer
                      description: The bytes that the adapter uses on this pod between rollouts.
                    peakMemory:
                      type: integer
                      description: The bytes that the adapter uses or has reserved on this pod now.
                    engines:
                      additionalProperties:
                        type: integer
                      type: object
                      description: The bytes of each engine that the adapter shares with other runtime
                        adapters on this pod.
                  required:
                  - pod
                  - incarnation
                  - address
                  - state
                  type: object
                type: array
              memory:
                additionalProperties:
                  type: integer
                default: {}
                description: The bytes that each wanted or loaded Triton model counts against a pod's
                  memory budget.
                type: object
              drains:
                default: []
                description: Pods that are taken out of traffic, either to unload the adapter or to update
                  it where two revisions do not fit in memory.
                items:
                  properties:
                    pod:
                      description: The pod's name.
                      type: string
                    outSince:
                      format: date-time
                      type: string
                      description: When the operator first saw that the pod gets no new connections.
                  required:
                  - pod
                  type: object
                type: array
              faults:
                default: []
                description: Operations, such as a load, that failed on a pod.
                items:
                  properties:
                    reason:
                      description: The cause as one CamelCase word.
                      type: string
                    message:
                      description: The cause and the fix.
                      type: string
                    pod:
                      description: The pod on which the operation failed.
                      type: string
                    incarnation:
                      description: The pod's uid and restart count at the time.
                      type: string
                    model:
                      description: The Triton model that the operation was for.
                      type: string
                    attempts:
                      description: Consecutive failures, not counting those that the store caused.
                      type: integer
                    retryAt:
                      format: date-time
                      type: string
                      description: When the operation is retried. Absent if a retry would fail the same
                        way.
                    loadedModels:
                      type: integer
                      description: 'After an out-of-memory error: the highest number of models on the
                        pod since then. The load is retried when the pod has fewer.'
                  required:
                  - reason
                  - message
                  - pod
                  - incarnation
                  - model
                  - attempts
                  type: object
                type: array
            type: object
            default:
              observedGeneration: -1
              conditions: []
              acknowledged:
                edits: 0
              history: []
              rollouts: []
              replicas: []
              memory: {}
              drains: []
              faults: []
            description: What Triton reports as serving, and the progress of the rollout.
          spec:
            properties:
              scale:
                default: 1.0
                description: The adapter's strength. At 1, it is applied as it was trained.
                maximum: 100
                minimum: -100
                type: number
              alpha:
                minimum: 0
                exclusiveMinimum: true
                maximum: 65536
                type: number
                description: The LoRA alpha used in training, for a file that does not record it. For
                  diffusion adapters, the default is the rank.
              skipComponents:
                items:
                  enum:
                  - unet
                  - transformer
                  - text_encoder
                  - text_encoder_2
                  - text_encoder_3
                  type: string
                maxItems: 5
                type: array
                description: Parts of a diffusion adapter to leave out, such as `text_encoder` when the
                  base is a UNet.
              baseModel:
                description: The BaseModel in this namespace that the adapter was trained on.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
              source:
                properties:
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
                  interval:
                    maxLength: 18
                    minLength: 2
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                      message: write a duration in whole hours, minutes and seconds, such as 5m or 1h30m
                    - rule: '!self.matches(r''^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$'') || duration(self)
                        >= duration(''10s'')'
                      message: the interval must be at least 10s
                    description: How often to check a branch or prefix for changed files and roll them
                      out, such as `10m`. Without it, the address is resolved once.
                required:
                - uri
                type: object
                description: Where the adapter's files are.
              mode:
                enum:
                - Merged
                - Runtime
                type: string
                description: '`Merged`, the default, builds a separate model with the adapter in its weights.
                  `Runtime` applies the adapter per request on a shared engine, with no GPU build of its
                  own.'
              stack:
                items:
                  properties:
                    scale:
                      default: 1.0
                      description: The adapter's strength. At 1, it is applied as it was trained.
                      maximum: 100
                      minimum: -100
                      type: number
                    alpha:
                      minimum: 0
                      exclusiveMinimum: true
                      maximum: 65536
                      type: number
                      description: The LoRA alpha used in training, for a file that does not record it.
                        For diffusion adapters, the default is the rank.
                    skipComponents:
                      items:
                        enum:
                        - unet
                        - transformer
                        - text_encoder
                        - text_encoder_2
                        - text_encoder_3
                        type: string
                      maxItems: 5
                      type: array
                      description: Parts of a diffusion adapter to leave out, such as `text_encoder` when
                        the base is a UNet.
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
                      required: *id003
                      type: object
                      description: Where this adapter's files are. Its `skipComponents` default to the
                        LoraAdapter's.
                  required:
                  - source
                  type: object
                maxItems: 7
                type: array
                description: Up to seven further adapters, whose updates are added to those of `source`.
                  Each has its own `scale`.
              scalePerRequest:
                type: boolean
                description: 'Add the FP32 input `lora_scale`, by which each request multiplies every
                  `scale`. It needs `mode: Runtime`, on `tensorrt` or `onnxruntime`.'
              samples:
                properties:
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
                  tolerance:
                    default: 0.02
                    description: How far an output may differ from the sample, as a share of its magnitude,
                      on top of rounding noise. For generated text, the share of samples that may differ.
                    minimum: 0
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                required: *id005
                type: object
                description: A JSON or safetensors file of inputs and the outputs that they gave in training.
                  Every replica must reproduce them. Only samples can detect a wrong base of the same
                  shape.
              allowOtherBase:
                type: boolean
                description: Serve the adapter even if its config names a different Hugging Face model
                  as its base.
              rollout:
                description: How a new revision replaces the old one. Each field defaults to the BaseModel's.
                properties:
                  steps:
                    items:
                      properties:
                        replicas:
                          maxLength: 4
                          pattern: ^([1-9][0-9]?|100)%$
                          x-kubernetes-int-or-string: true
                          x-kubernetes-validations: *id032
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
                      x-kubernetes-validations: *id033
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
                default: {}
              replicas:
                maximum: 1000
                minimum: 1
                type: integer
                description: How many of the pool's pods serve the adapter. The default is all of them.
                  If it is set, clients must call the adapter's own Service.
              suspend:
                type: boolean
                description: Start no new rollout, and hold the one in progress. The adapter keeps serving.
              deletionPolicy:
                default: Delete
                description: What happens when this object is deleted. `Delete` unloads the model, and
                  removes its stored files after the grace period. `Retain` unloads it and keeps the files.
                  `Orphan` keeps the files and leaves the model loaded.
                enum:
                - Delete
                - Retain
                - Orphan
                type: string
            required:
            - baseModel
            - source
            type: object
            description: The adapter to serve.
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$') && !self.metadata.name.contains('--')
            && !self.metadata.name.startsWith('triton-lora-')
          message: an adapter's name has at most 40 lower-case letters, digits and dashes, starts with
            a letter, ends with no dash, holds no '--' and does not start with 'triton-lora-'
