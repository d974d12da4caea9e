# Generated from the models by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: basemodels.triton-lora.dev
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
                      description: Ready, Available, Reconciling or Stalled.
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
              snapshots:
                default: []
                description: Copies of the source in the store, newest first.
                items:
                  properties:
                    request:
                      description: Fingerprint of the source and the store that this snapshot was made
                        for.
                      type: string
                    resolved:
                      description: The source's address, pinned to a commit where it has one.
                      type: string
                    digest:
                      description: Digest of the files.
                      type: string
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
                    type: string
                    description: The Triton backend to build for. The default is the operator's `defaultBackend`.
                  precision:
                    default: fp32
                    description: The type of the weights and the arithmetic. Floating-point inputs and
                      outputs stay FP32.
                    enum:
                    - fp32
                    - fp16
                    type: string
                  maxBatchSize:
                    default: 8
                    description: The largest batch that a request may hold.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  maxSequenceLength:
                    maximum: 1048576
                    minimum: 2
                    type: integer
                    description: The most tokens in a text input. The default is the model's own limit,
                      up to 1024.
                  maxImageSize:
                    maximum: 8192
                    minimum: 128
                    type: integer
                    description: The longest side, in pixels, of a UNet's image. The default is what it
                      was trained on.
                type: object
                default:
                  precision: fp32
                  maxBatchSize: 8
                description: How the model is built. A change rebuilds every adapter of this base.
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
                  gives the credentials. The default is public hf:// repositories and s3:// outside the
                  store.
              build:
                properties:
                  serviceAccountName:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                    description: The service account of the Jobs, for a cloud identity. They get no API
                      token.
                type: object
                default: {}
                description: How the Jobs run.
            required:
            - pool
            - source
            type: object
            description: What to build, how, and with whose credentials.
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63 && !self.metadata.name.contains('.')
          message: the name must have at most 63 characters and no dot
