# What an adapter's author needs: see docs/guides/security.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: support-team}
rules:
  - apiGroups: [triton-lora.dev]
    resources: [tritonpools, basemodels, loraadapters]
    verbs: [get, list, watch]
  - apiGroups: [triton-lora.dev]
    resources: [loraadapters]
    verbs: [create]
  # Without resourceNames, the team could change every adapter of the namespace.
  - apiGroups: [triton-lora.dev]
    resources: [loraadapters, loraadapters/scale]
    resourceNames: [support, support-next]
    verbs: [get, update, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: support-team}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: support-team}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: support-team}
