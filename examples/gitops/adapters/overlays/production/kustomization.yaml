apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: production
resources:
  - ../../base
patches:
  - patch: |
      apiVersion: triton-lora.dev/v1alpha1
      kind: BaseModel
      metadata: {name: distilbert}
      spec:
        rollout:
          steps:
            - replicas: 1
            - analysis: {duration: 5m}
            - pause: {}
  - patch: |
      apiVersion: triton-lora.dev/v1alpha1
      kind: LoraAdapter
      metadata: {name: legal}
      spec:
        replicas: 2
