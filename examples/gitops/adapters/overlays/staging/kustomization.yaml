apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: staging
resources:
  - ../../base
patches:
  # Each pool needs a prefix of its own.
  - patch: |
      apiVersion: triton-lora.dev/v1alpha1
      kind: TritonPool
      metadata: {name: triton}
      spec:
        store: {uri: s3://models/staging}
  # The next version, on trial. Moving this line to the base releases it.
  - patch: |
      apiVersion: triton-lora.dev/v1alpha1
      kind: LoraAdapter
      metadata: {name: support}
      spec:
        source: {uri: s3://adapters/support/v3}
