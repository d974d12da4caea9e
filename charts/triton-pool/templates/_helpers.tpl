{{- define "pool.name" -}}
{{- $name := .Values.name | default .Release.Name -}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,51}[a-z0-9])?$" $name) -}}
{{- fail (printf "%q cannot name a Service: set `name` to at most 53 lower-case letters, digits and hyphens, starting with a letter" $name) -}}
{{- end -}}
{{ $name }}
{{- end -}}

{{- define "pool.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "pool.labels" -}}
{{ include "pool.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "pool.metadata" -}}
name: {{ include "pool.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "pool.labels" . | nindent 2 }}
{{- end -}}

{{/* Takes (list $ IMAGE). */}}
{{- define "pool.image" -}}
{{- $root := first . -}}
{{- $image := last . -}}
{{- $repository := $image.repository -}}
{{- with $root.Values.images.registry -}}
{{- $path := regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $repository "" -}}
{{- $repository = printf "%s/%s" (trimSuffix "/" .) $path -}}
{{- end -}}
{{- $tagged := printf "%s:%s" $repository ($image.tag | default $root.Chart.AppVersion) -}}
{{ list $tagged $image.digest | compact | join "@" | quote }}
{{- end -}}

{{- define "pool.hasSidecar" -}}
{{- if or .Values.sidecar.enabled (include "pool.httpThreads" .) }}true{{ end -}}
{{- end -}}

{{/* Empty unless the pool serves language models. */}}
{{- define "pool.httpThreads" -}}
{{- $count := 0 -}}
{{- range list .Values.tensorrtLlm .Values.vllm -}}
{{- if and . .enabled }}{{ $count = max $count .httpThreads }}{{ end -}}
{{- end -}}
{{- with $count }}{{ . }}{{ end -}}
{{- end -}}

{{/* Not the pool's labels, or its pods would count as replicas. */}}
{{- define "pool.gatewaySelector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}-gateway
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "pool.gatewaySecret" -}}
{{ .Values.gateway.existingSecret | default (printf "%s-gateway" (include "pool.name" .)) }}
{{- end -}}

{{- define "pool.serverName" -}}
{{ .Values.tls.serverName | default (printf "%s.%s.svc" (include "pool.name" .) .Release.Namespace) }}
{{- end -}}

{{- define "pool.sidecarSecret" -}}
{{ .Values.sidecar.existingSecret | default (printf "%s-sidecar" (include "pool.name" .)) }}
{{- end -}}

{{- define "pool.keySecret" -}}
{{ .Values.restrictedApi.existingSecret | default (printf "%s-api-key" (include "pool.name" .)) }}
{{- end -}}

{{- define "pool.readerSecret" -}}
{{ .Values.store.readerSecret | default .Values.store.existingSecret }}
{{- end -}}

{{- define "pool.serviceAccount" -}}
{{- $account := .Values.serviceAccount -}}
{{ $account.name | default (ternary (include "pool.name" .) "default" $account.create) }}
{{- end -}}

{{- define "pool.storeUri" -}}
{{ required "set store.uri to s3://bucket/prefix" .Values.store.uri | trimSuffix "/" }}
{{- end -}}

{{/* Triton wants a custom endpoint inside the address, and always with its port. */}}
{{- define "pool.remoteRepository" -}}
{{- $uri := include "pool.storeUri" . -}}
{{- with .Values.store.endpoint -}}
{{- $url := urlParse . -}}
{{- $port := ternary ":443" ":80" (eq $url.scheme "https") -}}
{{- if regexMatch ":[0-9]+$" $url.host }}{{ $port = "" }}{{ end -}}
{{- $uri = printf "s3://%s://%s%s/%s" $url.scheme $url.host $port (trimPrefix "s3://" $uri) -}}
{{- end -}}
{{ $uri }}
{{- end -}}

{{- define "pool.securityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end -}}

{{/* What all of the chart's pods have in common. */}}
{{- define "pool.anyPod" -}}
{{- $context := .Values.podSecurityContext | default dict -}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" -}}
{{- /* OpenShift gives each namespace its own ids, and refuses a pod that names the image's. */ -}}
{{- range list "runAsUser" "runAsGroup" "fsGroup" -}}
{{- if eq (toString (get $context .)) "1000" }}{{ $context = omit $context . }}{{ end -}}
{{- end -}}
{{- end -}}
{{- /* A Service named `triton` would set TRITON_PORT and the like. */ -}}
enableServiceLinks: false
securityContext: {{- toYaml $context | nindent 2 }}
{{- with .Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* What Triton's pods and the hook's have in common. */}}
{{- define "pool.pod" -}}
{{ include "pool.anyPod" . }}
{{- $tolerations := .Values.tolerations | default list }}
{{- if or (int .Values.gpus) (contains "nvidia.com/" (toJson .Values.resources)) }}
{{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- range $field, $value := set (pick .Values "nodeSelector" "priorityClassName") "tolerations" $tolerations }}
{{- with $value }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The default requests are not in values.yaml, where one could exceed a user's limit. */}}
{{- define "pool.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- range $name, $size := dict "cpu" "500m" "memory" "4Gi" "ephemeral-storage" "10Gi" -}}
{{- if not (or (hasKey ($resources.requests | default dict) $name) (hasKey ($resources.limits | default dict) $name)) -}}
{{- $resources = merge $resources (dict "requests" (dict $name $size)) -}}
{{- end -}}
{{- end -}}
{{- with int .Values.gpus -}}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" .)) -}}
{{- end -}}
{{ toYaml $resources }}
{{- end -}}
