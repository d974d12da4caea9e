{{- define "operator.rules" }}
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
  # The Secrets that a TritonPool or a BaseModel names. The operator never lists Secrets.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  # A pool's record, while its store is down.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [triton-lora-records]
    verbs: [get, create, patch]
  # Each adapter's own Service.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch, create, patch, delete]
  # OpenShift requires this to put a pod's address into an EndpointSlice.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices/restricted]
    verbs: [create]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
{{- end }}
{{- if not (or .Values.rbac.clusterScoped .Values.watchNamespaces) }}
{{- fail "rbac.clusterScoped=false needs watchNamespaces: list the namespaces to serve" }}
{{- end }}
{{- $name := include "operator.name" . }}
{{- $wideName := include "operator.wideName" . }}
apiVersion: v1
kind: ServiceAccount
{{ include "operator.metadata" (list $ $name .Release.Namespace) }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "operator.metadata" (list $ (print $name ":lease") .Release.Namespace) }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
  # RBAC cannot tie this verb to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
{{ include "operator.binding" (list $ "Role" (print $name ":lease") .Release.Namespace) }}
{{- if .Values.rbac.clusterScoped }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "operator.metadata" (list $ $wideName "") }}
rules:
  # To read the type and memory of each node's GPUs.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  # Its uid tells this cluster from any other that uses the same store.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  {{- if not .Values.watchNamespaces }}
  {{- include "operator.rules" . }}
  {{- end }}
---
{{ include "operator.binding" (list $ "ClusterRole" $wideName "") }}
{{- end }}
{{- range .Values.watchNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "operator.metadata" (list $ $name .) }}
rules:
  {{- include "operator.rules" $ }}
  {{- if not $.Values.rbac.clusterScoped }}
  # Its uid tells this cluster from any other that uses the same store.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [{{ . | quote }}]
    verbs: [get]
  {{- end }}
---
{{ include "operator.binding" (list $ "Role" $name .) }}
{{- end }}
