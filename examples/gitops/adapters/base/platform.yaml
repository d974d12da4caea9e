# Only admins should write these two resources, so give this file its own code owners.
apiVersion: triton-lora.dev/v1alpha1
kind: TritonPool
metadata: {name: triton}
spec:
  selector: {matchLabels: {app: triton}}
  store:
    uri: s3://models/triton
    region: us-east-1
    secretRef: {name: store}
  restrictedApi:
    secretRef: {name: triton-api-key}
  # Adapters below this prefix are read with the store's keys.
  allowedSources:
    - prefix: s3://adapters/
---
apiVersion: triton-lora.dev/v1alpha1
kind: BaseModel
metadata: {name: distilbert}
spec:
  pool: triton
  source: {uri: hf://distilbert/distilbert-base-uncased}
  task: text-classification
  engine: {backend: tensorrt, precision: fp16, maxBatchSize: 8}
