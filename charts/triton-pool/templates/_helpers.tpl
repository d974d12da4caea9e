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
{{- if or .Values.sidecar.enabled .Values.tensorrtLlm.enabled }}true{{ end -}}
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

{{/* Takes (list $ NAME KEY). A random value, or the one that the cluster already has. */}}
{{- define "pool.randomSecret" -}}
{{- $root := first . -}}
{{- $name := index . 1 -}}
{{- $key := last . -}}
{{- $found := lookup "v1" "Secret" $root.Release.Namespace $name | default dict -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name | quote }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- include "pool.labels" $root | nindent 4 }}
data:
  {{ $key }}: {{ dig "data" $key "" $found | default (randAlphaNum 48 | b64enc) | quote }}
{{- end -}}
