{{- define "operator.name" -}}
{{- if contains .Chart.Name .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{ printf "%s-%s" .Release.Name .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end -}}
{{- end -}}

{{- define "operator.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "operator.labels" -}}
{{ include "operator.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* The name of cluster-wide objects. Releases of one name may serve different namespaces. */}}
{{- define "operator.wideName" -}}
{{ include "operator.name" . }}{{ if .Values.watchNamespaces }}:{{ .Release.Namespace }}{{ end }}
{{- end -}}

{{- define "operator.job" -}}
{{ .Values.metrics.job | default (printf "%s/%s" .Release.Namespace (include "operator.name" .)) }}
{{- end -}}

{{/* Takes (list $ IMAGE). */}}
{{- define "operator.image" -}}
{{- $root := first . -}}
{{- $image := last . -}}
{{- $name := $image.repository -}}
{{- with $root.Values.images.registry -}}
{{- /* As for Docker, a first part is a host if it has a dot or a port, or is localhost. */ -}}
{{- $path := regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $name "" -}}
{{- $name = printf "%s/%s" (trimSuffix "/" .) $path -}}
{{- end -}}
{{- $name = printf "%s:%s" $name (toString ($image.tag | default $root.Chart.AppVersion)) -}}
{{ list $name $image.digest | compact | join "@" | quote }}
{{- end -}}

{{/* What the operator's pods and the uninstall hook's have in common. */}}
{{- define "operator.pod" -}}
serviceAccountName: {{ include "operator.name" . }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
{{- with .Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $field := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $.Values $field }}
{{ toYaml (dict $field .) }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "operator.container" -}}
image: {{ include "operator.image" (list $ .Values.images.operator) }}
imagePullPolicy: {{ .Values.images.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end -}}

{{/* Takes (list $ KIND NAME NAMESPACE): binds that role to the operator's account. */}}
{{- define "operator.binding" -}}
{{- $root := first . -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ index . 1 }}Binding
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ index . 1 }}
  name: {{ index . 2 }}
subjects:
  - kind: ServiceAccount
    name: {{ include "operator.name" $root }}
    namespace: {{ $root.Release.Namespace | quote }}
{{ include "operator.metadata" (list $root (index . 2) (index . 3)) }}
{{- end -}}

{{/* Takes (list $ NAME NAMESPACE). It ends with the labels, so a caller can add more. */}}
{{- define "operator.metadata" -}}
metadata:
  name: {{ index . 1 }}
  {{- with index . 2 }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "operator.labels" (first .) | nindent 4 }}
{{- end -}}
