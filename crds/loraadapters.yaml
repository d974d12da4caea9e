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
              serving:
                type: string
                description: The revision that last took over on all replicas.
              target:
                type: string
                description: The revision that the spec asks for, once that is known.
              taskId:
                type: integer
                description: The `lora_task_id` of the serving revision, for a runtime adapter.
              pods:
                type: string
                description: Replicas that answer with the serving revision, out of all that should.
              readyReplicas:
                type: integer
                description: Replicas that answer with any revision.
              service:
                type: string
                description: The Service that leads to those replicas.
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
                description: The store that has the revisions of its history.
              attempt:
                type: string
                description: Changes with the spec, the base and the retry annotation, and with it failures
                  are forgotten.
              acknowledged:
                properties:
                  promote:
                    type: string
                    description: The value of the promote annotation that has been dealt with.
                  abort:
                    type: string
                    description: The value of the abort annotation that has been dealt with.
                  retry:
                    type: string
                    description: The value of the retry annotation that has been dealt with.
                  spec:
                    type: string
                    description: Fingerprint of the spec, leaving out `replicas`, `suspend` and `deletionPolicy`.
                  edits:
                    default: 0
                    description: Counts the changes of that fingerprint and the retries.
                    type: integer
                type: object
                default:
                  edits: 0
                description: What the operator has already acted on.
              wave:
                type: string
                description: The same for all adapters that have seen the latest change to their base
                  and its builders.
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
                description: Why this attempt has stopped.
              rejection:
                properties:
                  reason:
                    description: The cause as one CamelCase word.
                    type: string
                  message:
                    description: The cause and the fix.
                    type: string
                  revision:
                    description: The revision that was put back.
                    type: string
                  request:
                    description: Fingerprint of the settings that asked for it.
                    type: string
                  adapterDigest:
                    type: string
                    description: Digest of its adapter's files. Other revisions of those files are held
                      back too.
                  rules:
                    type: integer
                    description: The version of the rules that inspected it.
                  adapterSource:
                    type: string
                    description: The address that gave those files.
                  changes:
                    additionalProperties:
                      type: string
                    type: object
                    description: 'Where those files were serving already: the settings that it changed,
                      with their new values. Only revisions that keep one of these are held back.'
                required: &id001
                - reason
                - message
                - revision
                - request
                type: object
                description: The latest abort or failed step. It stands until a retry, or until the spec
                  asks for another revision and that serves.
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
                      description: The revision that was put back.
                      type: string
                    request:
                      description: Fingerprint of the settings that asked for it.
                      type: string
                    adapterDigest:
                      type: string
                      description: Digest of its adapter's files. Other revisions of those files are held
                        back too.
                    rules:
                      type: integer
                      description: The version of the rules that inspected it.
                    adapterSource:
                      type: string
                      description: The address that gave those files.
                    changes:
                      additionalProperties:
                        type: string
                      type: object
                      description: 'Where those files were serving already: the settings that it changed,
                        with their new values. Only revisions that keep one of these are held back.'
                  required: *id001
                  type: object
                type: array
                description: Those before it that still stand, newest first.
              resolvedAt:
                format: date-time
                type: string
                description: When the source was last looked at.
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
                description: Why the last look at a followed source came to nothing.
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
                description: How it stands with the builds for new pods and for `prebuildFor`.
              candidate:
                properties:
                  id:
                    description: Short digest of the recipe, the serving settings and the samples.
                    type: string
                  request:
                    description: Fingerprint of the settings that asked for this revision. A match needs
                      no Job.
                    type: string
                  source:
                    description: The address in the spec, with a digest in place of its query.
                    type: string
                  resolved:
                    description: That address, pinned to a commit where it has one.
                    type: string
                  origin:
                    description: What the spec said.
                    properties:
                      baseModel:
                        description: The BaseModel.
                        type: string
                      source:
                        properties:
                          uri:
                            description: '`hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`,
                              `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`: a folder, a weights
                              file, a `.zip` or a `.tar.gz`. A branch, tag or prefix is resolved once
                              and pinned in status.'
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
                        description: The adapter's files.
                      samples:
                        properties:
                          uri:
                            description: '`hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`,
                              `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`: a folder, a weights
                              file, a `.zip` or a `.tar.gz`. A branch, tag or prefix is resolved once
                              and pinned in status.'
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
                            description: How far an output may be off, as a share of its size, beyond
                              the precision's own noise.
                            minimum: 0
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                        required: &id004
                        - uri
                        type: object
                        description: The samples.
                    required: &id005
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
                            description: 'The adapter''s strength: 1 is as it was trained.'
                            maximum: 100
                            minimum: -100
                            type: number
                          alpha:
                            minimum: 0
                            exclusiveMinimum: true
                            maximum: 65536
                            type: number
                            description: The alpha of training, for a file that does not record it. The
                              default is the rank.
                          skipComponents:
                            items:
                              enum: &id006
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
                        description: The graph that the adapter needs.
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
                            type: string
                          definition:
                            type: integer
                            description: The version of the task's definition. A correction raises it.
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
                                description: The poolings, whose results are joined.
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
                                description: What follows the pooling.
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
                                      description: The values that it takes.
                                    outputs:
                                      maximum: 65536
                                      minimum: 1
                                      type: integer
                                      description: The values that it gives.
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
                                      description: The base's folder with its weights. Absent where the
                                        adapter brings them.
                                  required: &id011
                                  - kind
                                  type: object
                                type: array
                              truncateDim:
                                maximum: 65536
                                minimum: 1
                                type: integer
                                description: The values that are kept at the end.
                            required: &id012
                            - pooling
                            - layers
                            type: object
                            description: What sentence-transformers runs after the transformer, as modules.json
                              lists it.
                          prebuilt:
                            properties:
                              precision:
                                description: The type of its weights.
                                enum: &id013
                                - fp32
                                - fp16
                                - bf16
                                type: string
                              tensorParallelism:
                                description: The GPUs that it is split over.
                                type: integer
                            required: &id014
                            - precision
                            - tensorParallelism
                            type: object
                            description: Set where the base is an engine already, which then takes the
                              place of the settings.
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
                              and outputs stay FP32. The default is `fp32`. `tensorrt-llm` refuses that,
                              and its default is `bf16` for a base in bf16 and `fp16` for any other.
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
                            description: The length that TensorRT tunes for. The default is 128, or the
                              nearest that is allowed.
                          maxSequenceLength:
                            maximum: 1048576
                            minimum: 2
                            type: integer
                            description: The most tokens in a text input. The default is the model's own
                              limit, up to 1024. For `tensorrt-llm` it counts the prompt and the answer,
                              and the default goes up to 4096.
                          textPairs:
                            type: boolean
                            description: Whether a separator inside the input starts the second text of
                              a pair, for a model with segments such as BERT. The default is true, but
                              for a sentence-transformers embedding model. Set false if training joined
                              texts by hand.
                          minImageSize:
                            maximum: 8192
                            minimum: 64
                            type: integer
                            description: The shortest side, in pixels, of a UNet's image. The default
                              is 64.
                          optImageSize:
                            maximum: 8192
                            minimum: 64
                            type: integer
                            description: The side that TensorRT tunes for. The default is what the UNet
                              was trained on.
                          maxImageSize:
                            maximum: 8192
                            minimum: 128
                            type: integer
                            description: The longest side, in pixels, of a UNet's image. The default is
                              what it was trained on.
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
                            description: 'For `tensorrt-llm`: the GPUs of a pod that the model is split
                              over. The default is 1.'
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
                                  enum: &id018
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
                                description: The modules that runtime adapters may change. The default
                                  is all. Any of `q_proj`, `k_proj` and `v_proj` enables the three, and
                                  `gate_proj` or `up_proj` enables both.
                            type: object
                            description: 'For `tensorrt-llm`: what the engine that runtime adapters share
                              is built to take.'
                        type: object
                        description: The engine settings, with the backend filled in.
                      mode:
                        enum:
                        - Runtime
                        type: string
                        description: Set where the adapter is not merged, but applied by an engine that
                          adapters share.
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
                            description: Whether Triton joins waiting requests into batches.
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
                        description: 'For `tensorrt-llm`: the tokens that an engine''s key-value cache
                          holds. The default is `maxBatchSize` times `maxSequenceLength`.'
                      loraCache:
                        properties:
                          hostMemory:
                            default: 1Gi
                            description: For adapters in the pod's memory. It is raised to hold one of
                              the highest rank.
                            pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?)(Ki|Mi|Gi|Ti|k|M|G|T)$
                            type: string
                          gpuFraction:
                            default: 0.05
                            description: The share of the GPU's free memory for the adapters of running
                              requests. It is raised to hold one of the highest rank.
                            minimum: 0
                            exclusiveMinimum: true
                            maximum: 0.9
                            type: number
                        type: object
                        description: 'For `tensorrt-llm`: where an engine keeps runtime adapters. One
                          that it has evicted is sent to it again with the next request.'
                    type: object
                    default:
                      instances: 1
                      dynamicBatching:
                        enabled: true
                        maxQueueDelayMicroseconds: 0
                        preferredBatchSizes: &id022 []
                    description: How Triton runs it.
                  samples:
                    properties:
                      digest:
                        description: Digest of the file.
                        type: string
                      key:
                        description: Where the store has the requests that were made of it.
                        type: string
                      tolerance:
                        description: How far an output may be off.
                        minimum: 0
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                    required: &id023
                    - digest
                    - key
                    - tolerance
                    type: object
                    description: The user's samples that it has to reproduce.
                  rules:
                    type: integer
                    description: The version of the rules that inspected it. After an upgrade, it is inspected
                      again.
                  completedFrom:
                    type: string
                    description: The adapter's digest under an earlier release, which read fewer of its
                      files.
                  unconfirmed:
                    type: boolean
                    description: Its source could not be checked for such files. A retry or an edit checks
                      again.
                  notes:
                    default: &id024 []
                    description: What the merge had to assume.
                    items:
                      type: string
                    type: array
                  builds:
                    default: &id025 []
                    description: One for each kind of replica.
                    items:
                      properties:
                        target:
                          description: What the engine is tied to.
                          properties:
                            image:
                              description: The image of the Triton container.
                              type: string
                            gpu:
                              type: string
                              description: The type of GPU, where it is known.
                            tensorrt:
                              type: string
                              description: The image's TensorRT version, where the pool's `builders` state
                                it.
                            runtime:
                              enum: &id026
                              - tensorrt-rtx
                              - stand-in
                              type: string
                              description: Set where TensorRT-RTX built the engine in place of TensorRT,
                                or the sandbox's stand-in in place of TensorRT-LLM.
                            llmapi:
                              type: boolean
                              description: Set where the pool's `builders` ask for `llmapi`, which gets
                                the merged checkpoint.
                          required: &id027
                          - image
                          type: object
                        model:
                          type: string
                          description: The name of the Triton model that holds it.
                        upload:
                          type: string
                          description: Which upload of the artifact that model is a copy of.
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
                          description: Why there is no such model.
                        inconclusive:
                          type: boolean
                          description: The adapter's effect is below the precision's noise, so probes
                            cannot show it.
                        log:
                          type: string
                          description: Where the store keeps the log of the Job.
                        size:
                          type: integer
                          description: The bytes of the model's files.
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
                          description: 'For `tensorrt`: what the engine takes on a GPU besides those,
                            as its build found.'
                        tensors:
                          items:
                            type: string
                          type: array
                          description: Its inputs and outputs, with their types and shapes.
                        labels:
                          type: string
                          description: A classifier's labels in order. A long list is cut short, and has
                            a digest.
                        engine:
                          properties:
                            model:
                              description: The name of the Triton model that generates.
                              type: string
                            upload:
                              description: Which upload of the engine's artifact that is.
                              type: string
                            memory:
                              description: An estimate of the bytes that it takes on each of its GPUs.
                              type: integer
                          required: &id029
                          - model
                          - upload
                          - memory
                          type: object
                          description: 'For `tensorrt-llm`: what the model passes its requests to.'
                        taskId:
                          type: integer
                          description: 'For a runtime adapter: its id in the engine''s cache, from a digest
                            of its packed weights.'
                      required: &id030
                      - target
                      type: object
                    type: array
                  servingSince:
                    format: date-time
                    type: string
                    description: When it last took over on all replicas.
                  undone:
                    type: boolean
                    description: The adapter went back from it to an earlier revision, so it takes the
                      steps again.
                required: &id031
                - id
                - request
                - source
                - resolved
                - recipe
                type: object
                description: The revision on its way to traffic.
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
                          description: Switch this many replicas in all, such as `1` or `25%`.
                        pause:
                          properties:
                            duration:
                              minLength: 2
                              pattern: ^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$
                              type: string
                              description: How long to wait. Without it, the rollout waits to be promoted.
                          type: object
                          description: 'Wait for a time, or with `pause: {}` for promotion.'
                        analysis:
                          properties:
                            duration:
                              default: 2m
                              description: The shortest time to measure for. A clear rise in errors fails
                                the step sooner.
                              minLength: 2
                              pattern: ^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$
                              type: string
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
                      x-kubernetes-validations: &id033
                      - message: a step has exactly one of replicas, pause and analysis
                        rule: '[has(self.replicas), has(self.pause), has(self.analysis)].exists_one(is,
                          is)'
                    maxItems: 20
                    type: array
                  passed:
                    default: 0
                    description: How many of them are done.
                    type: integer
                  since:
                    format: date-time
                    type: string
                    description: When the step under way began. Absent while the rollout cannot start,
                      or is suspended.
                  canaries:
                    default: []
                    description: The replicas that the steps so far have chosen.
                    items:
                      properties:
                        pod:
                          description: The pod's name.
                          type: string
                        incarnation:
                          description: The pod's uid and restart count when it was chosen.
                          type: string
                        before:
                          description: What the old revision had answered there until then.
                          properties:
                            succeeded:
                              default: 0
                              description: Requests that were answered.
                              type: integer
                            failed:
                              default: 0
                              description: Requests that gave an error.
                              type: integer
                            microseconds:
                              default: 0
                              description: The time that the answered ones took, in all.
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
                            description: Requests that were answered.
                            type: integer
                          failed:
                            default: 0
                            description: Requests that gave an error.
                            type: integer
                          microseconds:
                            default: 0
                            description: The time that the answered ones took, in all.
                            type: integer
                        type: object
                        default:
                          succeeded: 0
                          failed: 0
                          microseconds: 0
                      old:
                        description: The requests to the old revision that they are compared with.
                        properties:
                          succeeded:
                            default: 0
                            description: Requests that were answered.
                            type: integer
                          failed:
                            default: 0
                            description: Requests that gave an error.
                            type: integer
                          microseconds:
                            default: 0
                            description: The time that the answered ones took, in all.
                            type: integer
                        type: object
                        default:
                          succeeded: 0
                          failed: 0
                          microseconds: 0
                      readings:
                        default: []
                        description: Where the counts stood at the start.
                        items:
                          properties:
                            incarnation:
                              description: The pod's uid and restart count.
                              type: string
                            counters:
                              properties:
                                front:
                                  description: The requests to the adapter's name since it was last switched.
                                  properties:
                                    succeeded:
                                      default: 0
                                      description: Requests that were answered.
                                      type: integer
                                    failed:
                                      default: 0
                                      description: Requests that gave an error.
                                      type: integer
                                    microseconds:
                                      default: 0
                                      description: The time that the answered ones took, in all.
                                      type: integer
                                  type: object
                                  default:
                                    succeeded: 0
                                    failed: 0
                                    microseconds: 0
                                reached:
                                  default: 0
                                  description: The requests that the revision behind it has had.
                                  type: integer
                              type: object
                              description: Where its counts stood when it was first read for this step.
                          required:
                          - incarnation
                          - counters
                          type: object
                        type: array
                    type: object
                    description: The figures of the analysis that is under way, or that failed.
                type: object
                description: How far the candidate has come.
              history:
                default: []
                description: Revisions that have served, newest first.
                items:
                  properties:
                    id:
                      description: Short digest of the recipe, the serving settings and the samples.
                      type: string
                    request:
                      description: Fingerprint of the settings that asked for this revision. A match needs
                        no Job.
                      type: string
                    source:
                      description: The address in the spec, with a digest in place of its query.
                      type: string
                    resolved:
                      description: That address, pinned to a commit where it has one.
                      type: string
                    origin:
                      description: What the spec said.
                      properties:
                        baseModel:
                          description: The BaseModel.
                          type: string
                        source:
                          properties:
                            uri:
                              description: '`hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`,
                                `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`: a folder, a
                                weights file, a `.zip` or a `.tar.gz`. A branch, tag or prefix is resolved
                                once and pinned in status.'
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
                          description: The adapter's files.
                        samples:
                          properties:
                            uri:
                              description: '`hf://org/repo[@revision][/path]`, `s3://bucket/path`, `https://host/path`,
                                `pvc://claim/path` or `oci://registry/repo[:tag|@digest]`: a folder, a
                                weights file, a `.zip` or a `.tar.gz`. A branch, tag or prefix is resolved
                                once and pinned in status.'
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
                              description: How far an output may be off, as a share of its size, beyond
                                the precision's own noise.
                              minimum: 0
                              exclusiveMinimum: true
                              maximum: 1
                              type: number
                          required: *id004
                          type: object
                          description: The samples.
                      required: *id005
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
                              description: 'The adapter''s strength: 1 is as it was trained.'
                              maximum: 100
                              minimum: -100
                              type: number
                            alpha:
                              minimum: 0
                              exclusiveMinimum: true
                              maximum: 65536
                              type: number
                              description: The alpha of training, for a file that does not record it.
                                The default is the rank.
                            skipComponents:
                              items:
                                enum: *id006
                                type: string
                              maxItems: 5
                              type: array
                              description: Parts of a diffusion adapter to leave out, such as `text_encoder`
                                when the base is a UNet.
                          type: object
                          description: How the adapter is merged.
                        fit:
                          description: The graph that the adapter needs.
                          properties:
                            task:
                              description: The task that the model is built for.
                              enum: *id007
                              type: string
                            definition:
                              type: integer
                              description: The version of the task's definition. A correction raises it.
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
                                  description: The poolings, whose results are joined.
                                  items:
                                    enum: *id008
                                    type: string
                                  type: array
                                layers:
                                  description: What follows the pooling.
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
                                        description: The values that it takes.
                                      outputs:
                                        maximum: 65536
                                        minimum: 1
                                        type: integer
                                        description: The values that it gives.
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
                                        description: The base's folder with its weights. Absent where
                                          the adapter brings them.
                                    required: *id011
                                    type: object
                                  type: array
                                truncateDim:
                                  maximum: 65536
                                  minimum: 1
                                  type: integer
                                  description: The values that are kept at the end.
                              required: *id012
                              type: object
                              description: What sentence-transformers runs after the transformer, as modules.json
                                lists it.
                            prebuilt:
                              properties:
                                precision:
                                  description: The type of its weights.
                                  enum: *id013
                                  type: string
                                tensorParallelism:
                                  description: The GPUs that it is split over.
                                  type: integer
                              required: *id014
                              type: object
                              description: Set where the base is an engine already, which then takes the
                                place of the settings.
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
                                inputs and outputs stay FP32. The default is `fp32`. `tensorrt-llm` refuses
                                that, and its default is `bf16` for a base in bf16 and `fp16` for any
                                other.
                            optBatchSize:
                              maximum: 4096
                              minimum: 1
                              type: integer
                              description: The batch size that TensorRT tunes for. The default is the
                                largest.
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
                              description: The length that TensorRT tunes for. The default is 128, or
                                the nearest that is allowed.
                            maxSequenceLength:
                              maximum: 1048576
                              minimum: 2
                              type: integer
                              description: The most tokens in a text input. The default is the model's
                                own limit, up to 1024. For `tensorrt-llm` it counts the prompt and the
                                answer, and the default goes up to 4096.
                            textPairs:
                              type: boolean
                              description: Whether a separator inside the input starts the second text
                                of a pair, for a model with segments such as BERT. The default is true,
                                but for a sentence-transformers embedding model. Set false if training
                                joined texts by hand.
                            minImageSize:
                              maximum: 8192
                              minimum: 64
                              type: integer
                              description: The shortest side, in pixels, of a UNet's image. The default
                                is 64.
                            optImageSize:
                              maximum: 8192
                              minimum: 64
                              type: integer
                              description: The side that TensorRT tunes for. The default is what the UNet
                                was trained on.
                            maxImageSize:
                              maximum: 8192
                              minimum: 128
                              type: integer
                              description: The longest side, in pixels, of a UNet's image. The default
                                is what it was trained on.
                            maxNumTokens:
                              maximum: 1048576
                              minimum: 1
                              type: integer
                              description: 'For `tensorrt-llm`: the most tokens in one step, over all
                                requests. The default is 8192, or `maxSequenceLength` if that is more.'
                            tensorParallelism:
                              maximum: 16
                              minimum: 1
                              type: integer
                              description: 'For `tensorrt-llm`: the GPUs of a pod that the model is split
                                over. The default is 1.'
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
                                    enum: *id018
                                    type: string
                                  maxItems: 7
                                  minItems: 1
                                  type: array
                                  description: The modules that runtime adapters may change. The default
                                    is all. Any of `q_proj`, `k_proj` and `v_proj` enables the three,
                                    and `gate_proj` or `up_proj` enables both.
                              type: object
                              description: 'For `tensorrt-llm`: what the engine that runtime adapters
                                share is built to take.'
                          type: object
                          description: The engine settings, with the backend filled in.
                        mode:
                          enum:
                          - Runtime
                          type: string
                          description: Set where the adapter is not merged, but applied by an engine that
                            adapters share.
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
                              description: Whether Triton joins waiting requests into batches.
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
                          description: 'For `tensorrt-llm`: the tokens that an engine''s key-value cache
                            holds. The default is `maxBatchSize` times `maxSequenceLength`.'
                        loraCache:
                          properties:
                            hostMemory:
                              default: 1Gi
                              description: For adapters in the pod's memory. It is raised to hold one
                                of the highest rank.
                              pattern: ^([0-9]{1,6}(\.[0-9]{1,3})?)(Ki|Mi|Gi|Ti|k|M|G|T)$
                              type: string
                            gpuFraction:
                              default: 0.05
                              description: The share of the GPU's free memory for the adapters of running
                                requests. It is raised to hold one of the highest rank.
                              minimum: 0
                              exclusiveMinimum: true
                              maximum: 0.9
                              type: number
                          type: object
                          description: 'For `tensorrt-llm`: where an engine keeps runtime adapters. One
                            that it has evicted is sent to it again with the next request.'
                      type: object
                      default:
                        instances: 1
                        dynamicBatching:
                          enabled: true
                          maxQueueDelayMicroseconds: 0
                          preferredBatchSizes: *id022
                      description: How Triton runs it.
                    samples:
                      properties:
                        digest:
                          description: Digest of the file.
                          type: string
                        key:
                          description: Where the store has the requests that were made of it.
                          type: string
                        tolerance:
                          description: How far an output may be off.
                          minimum: 0
                          exclusiveMinimum: true
                          maximum: 1
                          type: number
                      required: *id023
                      type: object
                      description: The user's samples that it has to reproduce.
                    rules:
                      type: integer
                      description: The version of the rules that inspected it. After an upgrade, it is
                        inspected again.
                    completedFrom:
                      type: string
                      description: The adapter's digest under an earlier release, which read fewer of
                        its files.
                    unconfirmed:
                      type: boolean
                      description: Its source could not be checked for such files. A retry or an edit
                        checks again.
                    notes:
                      default: *id024
                      description: What the merge had to assume.
                      items:
                        type: string
                      type: array
                    builds:
                      default: *id025
                      description: One for each kind of replica.
                      items:
                        properties:
                          target:
                            description: What the engine is tied to.
                            properties:
                              image:
                                description: The image of the Triton container.
                                type: string
                              gpu:
                                type: string
                                description: The type of GPU, where it is known.
                              tensorrt:
                                type: string
                                description: The image's TensorRT version, where the pool's `builders`
                                  state it.
                              runtime:
                                enum: *id026
                                type: string
                                description: Set where TensorRT-RTX built the engine in place of TensorRT,
                                  or the sandbox's stand-in in place of TensorRT-LLM.
                              llmapi:
                                type: boolean
                                description: Set where the pool's `builders` ask for `llmapi`, which gets
                                  the merged checkpoint.
                            required: *id027
                            type: object
                          model:
                            type: string
                            description: The name of the Triton model that holds it.
                          upload:
                            type: string
                            description: Which upload of the artifact that model is a copy of.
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
                            description: Why there is no such model.
                          inconclusive:
                            type: boolean
                            description: The adapter's effect is below the precision's noise, so probes
                              cannot show it.
                          log:
                            type: string
                            description: Where the store keeps the log of the Job.
                          size:
                            type: integer
                            description: The bytes of the model's files.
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
                            description: 'For `tensorrt`: what the engine takes on a GPU besides those,
                              as its build found.'
                          tensors:
                            items:
                              type: string
                            type: array
                            description: Its inputs and outputs, with their types and shapes.
                          labels:
                            type: string
                            description: A classifier's labels in order. A long list is cut short, and
                              has a digest.
                          engine:
                            properties:
                              model:
                                description: The name of the Triton model that generates.
                                type: string
                              upload:
                                description: Which upload of the engine's artifact that is.
                                type: string
                              memory:
                                description: An estimate of the bytes that it takes on each of its GPUs.
                                type: integer
                            required: *id029
                            type: object
                            description: 'For `tensorrt-llm`: what the model passes its requests to.'
                          taskId:
                            type: integer
                            description: 'For a runtime adapter: its id in the engine''s cache, from a
                              digest of its packed weights.'
                        required: *id030
                        type: object
                      type: array
                    servingSince:
                      format: date-time
                      type: string
                      description: When it last took over on all replicas.
                    undone:
                      type: boolean
                      description: The adapter went back from it to an earlier revision, so it takes the
                        steps again.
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
                      description: The address in the spec, with a digest in place of its query.
                      type: string
                    digest:
                      description: Digest of the adapter's files.
                      type: string
                    rollback:
                      default: false
                      description: Whether it went back to an earlier revision, and so skipped the steps.
                      type: boolean
                    startedAt:
                      description: When the revision was first known.
                      format: date-time
                      type: string
                    endedAt:
                      format: date-time
                      type: string
                      description: When it took over, failed or was given up.
                    outcome:
                      default: Progressing
                      description: How it ended.
                      enum:
                      - Progressing
                      - Succeeded
                      - Failed
                      - Aborted
                      - Superseded
                      type: string
                    reason:
                      type: string
                      description: Why it failed, as one CamelCase word.
                    message:
                      type: string
                      description: The beginning of the cause.
                  required:
                  - revision
                  - source
                  - digest
                  - startedAt
                  type: object
                type: array
              replicas:
                default: []
                description: What each running pod that should have the adapter, or still has it, serves.
                items:
                  properties:
                    pod:
                      description: The pod's name.
                      type: string
                    incarnation:
                      description: The pod's uid and restart count.
                      type: string
                    address:
                      description: Where its Triton listens, for unloading after the pool is gone.
                      type: string
                    state:
                      description: Whether the pod answers to the adapter's name.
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
                      description: The revision that answers, as Triton reports it.
                    served:
                      items:
                        type: string
                      type: array
                      description: The loaded models that have answered to the adapter's name here. Going
                        back to one of them needs no store.
                    routed:
                      type: boolean
                      description: Whether the adapter's Service sends requests here.
                    memory:
                      type: integer
                      description: The bytes that the adapter takes here between rollouts.
                    peakMemory:
                      type: integer
                      description: The bytes that it takes or has reserved here now.
                    engines:
                      additionalProperties:
                        type: integer
                      type: object
                      description: The bytes of each engine that it shares with other runtime adapters
                        here.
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
                description: The bytes that each Triton model counts as, while it is wanted or loaded.
                type: object
              drains:
                default: []
                description: Pods that are out of the traffic, to be unloaded or to swap without room
                  for two copies.
                items:
                  properties:
                    pod:
                      description: The pod's name.
                      type: string
                    outSince:
                      format: date-time
                      type: string
                      description: When it was first seen to get no new connections.
                  required:
                  - pod
                  type: object
                type: array
              faults:
                default: []
                description: Steps that failed on a pod.
                items:
                  properties:
                    reason:
                      description: The cause as one CamelCase word.
                      type: string
                    message:
                      description: The cause and the fix.
                      type: string
                    pod:
                      description: The pod on which a step failed.
                      type: string
                    incarnation:
                      description: The pod's uid and restart count at the time.
                      type: string
                    model:
                      description: The Triton model that the step was about.
                      type: string
                    attempts:
                      description: Failures in a row, leaving out those that the store caused.
                      type: integer
                    retryAt:
                      format: date-time
                      type: string
                      description: When the step is tried again. Absent where it would only fail again.
                    loadedModels:
                      type: integer
                      description: 'After running out of memory: the most models on the pod since. It
                        is tried with fewer.'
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
            description: What Triton reports as serving, and how the rollout stands.
          spec:
            properties:
              scale:
                default: 1.0
                description: 'The adapter''s strength: 1 is as it was trained.'
                maximum: 100
                minimum: -100
                type: number
              alpha:
                minimum: 0
                exclusiveMinimum: true
                maximum: 65536
                type: number
                description: The alpha of training, for a file that does not record it. The default is
                  the rank.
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
                    description: 'Follow a branch or prefix: look again this often, such as `10m`, and
                      roll out new bytes.'
                required:
                - uri
                type: object
                description: The adapter's files.
              mode:
                enum:
                - Merged
                - Runtime
                type: string
                description: 'Merged, the default, builds a model of its own. Runtime needs the backend
                  `tensorrt-llm`, and no GPU build: one engine applies the adapter to each request.'
              samples:
                properties:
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
                  tolerance:
                    default: 0.02
                    description: How far an output may be off, as a share of its size, beyond the precision's
                      own noise.
                    minimum: 0
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                required: *id004
                type: object
                description: A JSON or safetensors file of inputs, and of the outputs that they gave in
                  training. Every replica must reproduce them. Nothing else can reveal a wrong base of
                  the same shape.
              allowOtherBase:
                type: boolean
                description: Serve the adapter although its config names another Hugging Face model than
                  the base.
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
                      x-kubernetes-validations: *id033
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
                default: {}
              replicas:
                maximum: 1000
                minimum: 1
                type: integer
                description: Serve on this many of the pool's pods, and not on all. Clients must then
                  call the adapter's own Service.
              suspend:
                type: boolean
                description: Start no rollout, and hold the one under way. What serves is kept serving.
              deletionPolicy:
                default: Delete
                description: 'What deleting this object leaves. Delete: nothing, after the store''s grace
                  period. Retain: its files in the store. Orphan: those, and the model on the running
                  pods.'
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
