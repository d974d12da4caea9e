# Generated from the models by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tritonpools.triton-lora.dev
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: triton-lora.dev
  scope: Namespaced
  names:
    kind: TritonPool
    plural: tritonpools
    singular: tritonpool
    categories:
    - triton-lora
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      priority: 0
    - name: Phase
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 0
    - name: Pods
      type: string
      jsonPath: .status.pods
      priority: 0
    - name: Prebuilt
      type: string
      jsonPath: .status.conditions[?(@.type=="Prebuilt")].status
      priority: 0
    - name: Store
      type: string
      jsonPath: .spec.store.uri
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A set of Triton pods and their model store. Only admins should be allowed to write
          it.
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
              pods:
                type: string
                description: Ready replicas out of all that the selector matches.
              replicas:
                default: []
                description: Each pod that the selector matches.
                items:
                  properties:
                    pod:
                      description: The pod's name.
                      type: string
                    state:
                      description: Ready, Filling (loading the pool's adapters), Starting, Unreachable,
                        Misconfigured, or Taken (by another pool).
                      type: string
                    target:
                      description: The GPU type and Triton image that the pod's engines are built for.
                      properties:
                        image:
                          description: The image of the Triton container.
                          type: string
                        gpu:
                          type: string
                          description: The GPU type, if it is known.
                        tensorrt:
                          type: string
                          description: The image's TensorRT version, if the pool's `builders` state it.
                        runtime:
                          enum:
                          - tensorrt-rtx
                          - stand-in
                          type: string
                          description: Set if the engine was built by TensorRT-RTX instead of TensorRT,
                            or by the sandbox's stand-in instead of TensorRT-LLM.
                        llmapi:
                          type: boolean
                          description: True if the pool's `builders` ask for `llmapi`, which serves the
                            merged checkpoint.
                      required:
                      - image
                      type: object
                    message:
                      type: string
                      description: Why the replica is not ready.
                  required:
                  - pod
                  - state
                  type: object
                type: array
              store:
                properties:
                  uri:
                    description: The bucket and the prefix.
                    type: string
                  endpoint:
                    type: string
                    description: The S3 server.
                required:
                - uri
                type: object
                description: The store that this pool owns. No other pool in the cluster may use it.
              cleanup:
                properties:
                  last:
                    properties:
                      time:
                        description: When the clean-up ended.
                        format: date-time
                        type: string
                      count:
                        description: 'How many items it removed: models, stored sources and builds, uploads,
                          logs and caches.'
                        type: integer
                      size:
                        description: The size of the removed items, in bytes.
                        type: integer
                    required:
                    - time
                    - count
                    - size
                    type: object
                    description: The operator's last clean-up that removed anything.
                  blocked:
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
                    description: Why clean-up cannot run.
                type: object
                description: The state of the store's clean-up.
              deletions:
                items:
                  properties:
                    adapter:
                      description: The deleted adapter's name.
                      type: string
                    uid:
                      description: Its uid.
                      type: string
                    deletionPolicy:
                      description: The policy that it was deleted under.
                      enum:
                      - Delete
                      - Retain
                      - Orphan
                      type: string
                    pods:
                      default: []
                      description: The pods that have yet to unload it.
                      items:
                        type: string
                      type: array
                    models:
                      default: []
                      description: Its models that those pods may still have been loading.
                      items:
                        type: string
                      type: array
                    unrecorded:
                      type: boolean
                      description: True until the store has been told of the deletion.
                    retained:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      description: Until then, the part of its status that the store is to keep.
                  required:
                  - adapter
                  - uid
                  - deletionPolicy
                  type: object
                type: array
                description: Deleted adapters that a pod or the store was out of reach for. The operator
                  finishes each when they are back.
            type: object
            default:
              observedGeneration: -1
              conditions: []
              replicas: []
            description: What the operator has read back from the pods and the store.
          spec:
            description: Which pods run Triton, and where they read models.
            properties:
              selector:
                properties:
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                      type: string
                    default: {}
                    description: Labels that a pod must have.
                    maxProperties: 32
                    type: object
                  matchExpressions:
                    default: []
                    description: Further requirements, all of which a pod must meet.
                    items:
                      properties:
                        key:
                          description: The label's key.
                          maxLength: 317
                          type: string
                        operator:
                          description: How the label relates to `values`.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          default: []
                          description: The values for In and NotIn.
                          items:
                            maxLength: 63
                            pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                            type: string
                          maxItems: 32
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values; Exists and DoesNotExist take none
                        rule: (self.operator in ['In', 'NotIn']) == (size(self.values) > 0)
                    maxItems: 32
                    type: array
                type: object
                x-kubernetes-validations:
                - message: 'an empty selector would match every pod: give the labels of the Triton pods'
                  rule: size(self.matchLabels) + size(self.matchExpressions) > 0
                description: Selects the Triton pods in this namespace.
              store:
                properties:
                  uri:
                    description: The store's address, as `s3://bucket/prefix`. It must match the sidecar's
                      `--store`, or Triton's `--model-repository` if there is no sidecar.
                    maxLength: 512
                    pattern: ^s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/[A-Za-z0-9_-][A-Za-z0-9._-]*)*/?$
                    type: string
                  endpoint:
                    maxLength: 253
                    pattern: ^https?://[-A-Za-z0-9._:\[\]]+/?$
                    type: string
                    description: The S3 server, such as `http://minio.ml.svc:9000`. Include the namespace,
                      because the operator calls it from its own. The default is AWS.
                  region:
                    maxLength: 63
                    pattern: ^[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?$
                    type: string
                    description: The bucket's region.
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
                    description: A Secret with `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. Without
                      it, the operator and the Jobs use their pods' cloud identities.
                required:
                - uri
                type: object
                description: The model store. The operator writes it, and Triton or its sidecar reads
                  it.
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
                description: The only places that adapters may come from, unless their BaseModel has its
                  own list. The longest matching prefix supplies the credentials. The default is public
                  hf:// repositories.
              sidecar:
                properties:
                  port:
                    default: 8003
                    description: The port that the sidecar listens on.
                    maximum: 65535
                    minimum: 1
                    type: integer
                  secretRef:
                    properties:
                      name:
                        description: Name of a Secret in this namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required: *id001
                    type: object
                    description: A Secret with `token`, which signs the operator's requests to the sidecar.
                      The sidecar must have the same token.
                required:
                - secretRef
                type: object
                description: Set this if each pod runs `triton-lora sidecar`, which downloads models into
                  a local repository for Triton. The backends `vllm` and `tensorrt-llm` require it.
              restrictedApi:
                properties:
                  header:
                    default: admin-key
                    description: 'The header that carries the key: the name before the `=` in Triton''s
                      `--grpc-restricted-protocol`.'
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9_.]*[a-z0-9])?$
                    type: string
                  secretRef:
                    properties:
                      name:
                        description: Name of a Secret in this namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required: *id001
                    type: object
                    description: 'A Secret with `key`: the value after the `=` in that flag. During a
                      rotation, it may also hold the old key as `previousKey`.'
                required:
                - secretRef
                type: object
                description: Set this if Triton runs with `--grpc-restricted-protocol`.
              tls:
                properties:
                  caSecretRef:
                    properties:
                      name:
                        description: Name of a Secret in this namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required: *id001
                    type: object
                    description: A Secret with `ca.crt`, the certificate authorities to trust. The default
                      is the public ones.
                  serverName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: The name to expect in Triton's certificate. The default is each pod's
                      address.
                  clientSecretRef:
                    properties:
                      name:
                        description: Name of a Secret in this namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required: *id001
                    type: object
                    description: A Secret with the operator's `tls.crt` and `tls.key`, for `--grpc-use-ssl-mutual`.
                type: object
                description: Set this if Triton runs with `--grpc-use-ssl`.
              cleanup:
                properties:
                  enabled:
                    default: true
                    description: Whether the operator deletes unused files. If false, it only records
                      them, and `triton-lora gc` deletes them.
                    type: boolean
                  gracePeriod:
                    default: 24h
                    description: How long files stay in the store after their last use.
                    maxLength: 18
                    minLength: 2
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches(r'^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$')
                      message: write a duration in whole hours, minutes and seconds, such as 5m or 1h30m
                type: object
                default:
                  enabled: true
                  gracePeriod: 24h
                description: How unused files are deleted from the store.
              grpcPort:
                default: 8001
                description: Triton's gRPC port.
                maximum: 65535
                minimum: 1
                type: integer
              httpPort:
                default: 8000
                description: Triton's HTTP port, for the adapters' Services.
                maximum: 65535
                minimum: 1
                type: integer
              memoryBudgets:
                default: []
                description: How much memory adapters may use on each pod, by GPU type. The default is
                  90% of the node's label `nvidia.com/gpu.memory`, less what Triton's CUDA pool has beyond
                  512 MiB. If the GPU's memory is unknown, there is no limit.
                items:
                  properties:
                    gpu:
                      maxLength: 63
                      pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                      type: string
                      description: The GPU type that this budget is for. Omit it to cover all types without
                        their own entry.
                    size:
                      description: The memory that all adapters on one pod may use together, such as `20Gi`.
                      type: string
                      x-kubernetes-validations:
                      - rule: self.matches(r'^([0-9]{1,6}(\.[0-9]{1,3})?)(Ki|Mi|Gi|Ti|k|M|G|T)$')
                        message: write a size as Kubernetes does, such as 512Mi or 20Gi
                      maxLength: 32
                  required:
                  - size
                  type: object
                maxItems: 32
                type: array
              targets:
                properties:
                  gpuLabel:
                    default: nvidia.com/gpu.product
                    description: The node label that names the type of GPU. Builds select their node by
                      it.
                    maxLength: 317
                    pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                    type: string
                  gpu:
                    maxLength: 63
                    pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                    type: string
                    description: The GPU type of all pods. It overrides their nodes' label.
                  image:
                    maxLength: 512
                    minLength: 1
                    pattern: ^[!-~]+$
                    type: string
                    description: The Triton image to build for. It overrides the pods' own image.
                type: object
                default:
                  gpuLabel: nvidia.com/gpu.product
                description: How a pod's GPU type and image are found. The pod annotations `triton-lora.dev/gpu`
                  and `triton-lora.dev/image` override them for single pods.
              builders:
                default: []
                description: Which builder to use for which Triton image. Needed if the image's tag names
                  no NVIDIA release, or if the default builder does not fit.
                items:
                  properties:
                    serverImage:
                      description: A Triton image, exactly as a target or `prebuildFor` names it.
                      maxLength: 512
                      minLength: 1
                      pattern: ^[!-~]+$
                      type: string
                    image:
                      maxLength: 512
                      minLength: 1
                      pattern: ^[!-~]+$
                      type: string
                      description: The builder image to use for that Triton image. Both must have the
                        same TensorRT version.
                    tensorrtVersion:
                      maxLength: 32
                      pattern: ^[0-9]+(\.[0-9]+)+$
                      type: string
                      description: The Triton image's TensorRT version, such as `10.13.3`. A builder with
                        another version refuses to build.
                    llmapi:
                      type: boolean
                      description: Serve merged checkpoints with NVIDIA's `llmapi` model, for an image
                        whose TensorRT-LLM no longer supports engines. The default is false, whatever
                        the image's tag.
                  required:
                  - serverImage
                  type: object
                maxItems: 32
                type: array
              prebuildFor:
                default: []
                description: Triton images that you plan to upgrade to. Every adapter is built for them
                  on each of the pool's GPU types. The condition `Prebuilt` turns true when that is done.
                items:
                  maxLength: 512
                  minLength: 1
                  pattern: ^[!-~]+$
                  type: string
                maxItems: 4
                type: array
            required:
            - selector
            - store
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63 && !self.metadata.name.contains('.')
          message: the name must have at most 63 characters and no dot
