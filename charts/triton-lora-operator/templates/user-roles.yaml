{{- /* Roles for users, to bind in a namespace. `admin` is never aggregated: a TritonPool can use the
operator's own cloud identity. */}}
{{- if .Values.rbac.clusterScoped }}
{{- $write := list "create" "update" "patch" "delete" "deletecollection" }}
{{- range $role, $builtIn := dict "viewer" "view" "author" "edit" "admin" "" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "operator.metadata" (list $ (printf "%s:%s" (include "operator.wideName" $) $role) "") }}
    {{- if and $builtIn $.Values.rbac.aggregate }}
    rbac.authorization.k8s.io/aggregate-to-{{ $builtIn }}: "true"
    {{- end }}
rules:
  - apiGroups: [triton-lora.dev]
    resources: [tritonpools, basemodels, loraadapters]
    verbs: [get, list, watch]
  {{- if ne $role "viewer" }}
  - apiGroups: [triton-lora.dev]
    resources: [loraadapters{{ if eq $role "admin" }}, basemodels, tritonpools{{ end }}]
    verbs: [{{ join ", " $write }}]
  - apiGroups: [triton-lora.dev]
    resources: [loraadapters/scale]
    verbs: [get, update, patch]
  {{- end }}
{{- end }}
{{- end }}
