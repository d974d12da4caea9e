apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: models
  namespace: flux-system
spec:
  url: https://git.example/ml/models.git
  ref: {branch: main}
  interval: 1m
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: adapters
  namespace: flux-system
spec:
  sourceRef: {kind: GitRepository, name: models}
  path: ./adapters/overlays/staging
  interval: 10m
  prune: true
  # Ready only once Triton serves what Git asks for.
  wait: true
  # Longer than the wait for a GPU, the build and the steps together.
  timeout: 45m
  retryInterval: 2m
