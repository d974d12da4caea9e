apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "operator.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "operator.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "operator.name" . }}
  labels: {{- include "operator.labels" . | nindent 4 }}
rules:
  - apiGroups: [triton-lora.dev]
    resources: [tritonpools, basemodels, loraadapters]
    verbs: [get, list, watch]
  # For the finalizer.
  - apiGroups: [triton-lora.dev]
    resources: [loraadapters]
    verbs: [patch]
  - apiGroups: [triton-lora.dev]
    resources: [tritonpools/status, basemodels/status, loraadapters/status]
    verbs: [update]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # Nodes for their GPU label, and Secrets for the store's keys. Neither is ever listed.
  - apiGroups: [""]
    resources: [nodes, secrets]
    verbs: [get]
  # Its uid tells this cluster from any other that uses the same store.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  # Each adapter's own Service.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "operator.name" . }}
  labels: {{- include "operator.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "operator.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "operator.name" . }}
    namespace: {{ .Release.Namespace }}
