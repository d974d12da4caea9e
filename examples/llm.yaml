# The pool's pods need a vLLM image of Triton, and the sidecar: see docs/guides/llms.md.
apiVersion: triton-lora.dev/v1alpha1
kind: TritonPool
metadata: {name: llm}
spec:
  selector: {matchLabels: {app: llm}}
  store:
    uri: s3://models/llm
    region: us-east-1
    secretRef: {name: store}
  sidecar:
    secretRef: {name: llm-sidecar}
---
apiVersion: triton-lora.dev/v1alpha1
kind: BaseModel
metadata: {name: qwen}
spec:
  pool: llm
  source: {uri: hf://Qwen/Qwen2.5-1.5B-Instruct}
  engine:
    backend: vllm
    maxBatchSize: 16
    maxSequenceLength: 4096
    # The limits of the engine that runtime adapters share.
    lora: {maxRank: 32}
  serving:
    kvCacheTokens: 32768
    loraCache: {maxAdapters: 8}
  build:
    resources: {limits: {memory: 24Gi}}
  allowedSources:
    - prefix: s3://adapters/qwen
---
# Applied to each request by the shared engine, so another adapter loads no further engine.
apiVersion: triton-lora.dev/v1alpha1
kind: LoraAdapter
metadata: {name: sql}
spec:
  baseModel: qwen
  source: {uri: s3://adapters/qwen/sql/v1}
  mode: Runtime
---
# Merged into an engine of its own, as an adapter that also trains the embeddings must be.
apiVersion: triton-lora.dev/v1alpha1
kind: LoraAdapter
metadata: {name: medical}
spec:
  baseModel: qwen
  source: {uri: s3://adapters/qwen/medical/v3}
  mode: Merged
