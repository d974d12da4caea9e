# On every pod of the pool.
apiVersion: triton-lora.dev/v1alpha1
kind: LoraAdapter
metadata: {name: support}
spec:
  baseModel: distilbert
  source: {uri: s3://adapters/support/v2}
---
# On one pod. Clients call it through the Service lora-legal.
apiVersion: triton-lora.dev/v1alpha1
kind: LoraAdapter
metadata: {name: legal}
spec:
  baseModel: distilbert
  source: {uri: s3://adapters/legal/v1}
  replicas: 1
