# The CRDs (../crds) and the namespace are left out, so that `kubectl delete -k` keeps them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: triton-lora
resources:
  - operator.yaml
