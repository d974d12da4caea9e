# Generated from the models by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: loraadapters.triton-lora.dev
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
              pods:
                type: string
                description: Replicas that answer with the serving revision, out of all.
              pool:
                type: string
                description: The TritonPool on which the adapter is loaded.
              attempt:
                type: string
                description: Changes with the spec, the base and the retry annotation, and with it failures
                  are forgotten.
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
                required: &id001
                - reason
                - message
                type: object
                description: Why this attempt has stopped.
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
                required: *id001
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
                required: *id001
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
                    description: The address in the spec.
                    type: string
                  resolved:
                    description: That address, pinned to a commit where it has one.
                    type: string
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
                              enum: &id002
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
                            enum: &id003
                            - text-classification
                            - token-classification
                            - feature-extraction
                            - sentence-embedding
                            - causal-lm
                            - image-classification
                            - clip-text
                            - clip-text-with-projection
                            - diffusion-unet
                            type: string
                          graph:
                            additionalProperties:
                              type: integer
                            default: {}
                            description: Config values that the adapter changes and that shape the graph,
                              such as `num_labels`.
                            type: object
                        required: &id004
                        - task
                        type: object
                      engine:
                        properties:
                          backend:
                            enum: &id005
                            - tensorrt
                            - onnxruntime
                            type: string
                            description: The Triton backend to build for. The default is the operator's
                              `defaultBackend`.
                          precision:
                            default: fp32
                            description: The type of the weights and the arithmetic. Floating-point inputs
                              and outputs stay FP32.
                            enum: &id006
                            - fp32
                            - fp16
                            - bf16
                            type: string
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
                              limit, up to 1024.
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
                        type: object
                        description: The engine settings, with the backend filled in.
                    required: &id007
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
                            default: &id008 []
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
                          preferredBatchSizes: &id009 []
                        description: How requests are joined into batches.
                    type: object
                    default:
                      instances: 1
                      dynamicBatching:
                        enabled: true
                        maxQueueDelayMicroseconds: 0
                        preferredBatchSizes: &id010 []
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
                    required: &id011
                    - digest
                    - key
                    - tolerance
                    type: object
                    description: The user's samples that it has to reproduce.
                  notes:
                    default: &id012 []
                    description: What the merge had to assume.
                    items:
                      type: string
                    type: array
                  builds:
                    default: &id013 []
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
                              enum:
                              - tensorrt-rtx
                              type: string
                              description: Set where TensorRT-RTX built the engine in place of TensorRT.
                          required: &id014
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
                          required: *id001
                          type: object
                          description: Why there is no such model.
                        inconclusive:
                          type: boolean
                          description: The adapter's effect is below the precision's noise, so probes
                            cannot show it.
                        log:
                          type: string
                          description: Where the store keeps the log of the Job.
                      required: &id015
                      - target
                      type: object
                    type: array
                  servingSince:
                    format: date-time
                    type: string
                    description: When it last took over on all replicas.
                required: &id016
                - id
                - request
                - source
                - resolved
                - recipe
                type: object
                description: The revision on its way to traffic.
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
                      description: The address in the spec.
                      type: string
                    resolved:
                      description: That address, pinned to a commit where it has one.
                      type: string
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
                                enum: *id002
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
                              enum: *id003
                              type: string
                            graph:
                              additionalProperties:
                                type: integer
                              default: {}
                              description: Config values that the adapter changes and that shape the graph,
                                such as `num_labels`.
                              type: object
                          required: *id004
                          type: object
                        engine:
                          properties:
                            backend:
                              enum: *id005
                              type: string
                              description: The Triton backend to build for. The default is the operator's
                                `defaultBackend`.
                            precision:
                              default: fp32
                              description: The type of the weights and the arithmetic. Floating-point
                                inputs and outputs stay FP32.
                              enum: *id006
                              type: string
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
                                own limit, up to 1024.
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
                          type: object
                          description: The engine settings, with the backend filled in.
                      required: *id007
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
                              default: *id008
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
                            preferredBatchSizes: *id009
                          description: How requests are joined into batches.
                      type: object
                      default:
                        instances: 1
                        dynamicBatching:
                          enabled: true
                          maxQueueDelayMicroseconds: 0
                          preferredBatchSizes: *id010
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
                      required: *id011
                      type: object
                      description: The user's samples that it has to reproduce.
                    notes:
                      default: *id012
                      description: What the merge had to assume.
                      items:
                        type: string
                      type: array
                    builds:
                      default: *id013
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
                                enum:
                                - tensorrt-rtx
                                type: string
                                description: Set where TensorRT-RTX built the engine in place of TensorRT.
                            required: *id014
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
                            required: *id001
                            type: object
                            description: Why there is no such model.
                          inconclusive:
                            type: boolean
                            description: The adapter's effect is below the precision's noise, so probes
                              cannot show it.
                          log:
                            type: string
                            description: Where the store keeps the log of the Job.
                        required: *id015
                        type: object
                      type: array
                    servingSince:
                      format: date-time
                      type: string
                      description: When it last took over on all replicas.
                  required: *id016
                  type: object
                type: array
              replicas:
                default: []
                description: What each running pod of the pool serves.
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
                      - Failed
                      - Unreachable
                      type: string
                    revision:
                      type: string
                      description: The revision that answers, as Triton reports it.
                  required:
                  - pod
                  - incarnation
                  - address
                  - state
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
              history: []
              replicas: []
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
                    pattern: ^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$
                    type: string
                    x-kubernetes-validations:
                    - message: the interval must be at least 10s
                      rule: duration(self) >= duration('10s')
                    description: 'Follow a branch or prefix: look again this often, such as `10m`, and
                      roll out new bytes.'
                required:
                - uri
                type: object
                description: The adapter's files.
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
                required:
                - uri
                type: object
                description: A JSON or safetensors file of inputs, and of the outputs that they gave in
                  training. Every replica must reproduce them. Nothing else can reveal a wrong base of
                  the same shape.
              rollout:
                properties:
                  rollbackWindow:
                    default: 5m
                    description: How long the previous revision stays loaded, so that going back to it
                      takes no load.
                    minLength: 2
                    pattern: ^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$
                    type: string
                type: object
                default:
                  rollbackWindow: 5m
                description: How a new revision replaces the old one.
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
