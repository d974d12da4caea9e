apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: adapters
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example/ml/models.git
    targetRevision: main
    path: adapters/overlays/production
  destination:
    server: https://kubernetes.default.svc
    namespace: production
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions:
      # The CRDs come with the operator's chart, which may be synced later.
      - SkipDryRunOnMissingResource=true
      - RespectIgnoreDifferences=true
  # Git sets the first replica count. `kubectl scale` or an autoscaler sets later ones.
  ignoreDifferences:
    - group: triton-lora.dev
      kind: LoraAdapter
      name: legal
      jsonPointers: [/spec/replicas]
