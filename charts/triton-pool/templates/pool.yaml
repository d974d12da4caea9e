{{- if .Values.pool.create -}}
apiVersion: triton-lora.dev/v1alpha1
kind: TritonPool
metadata: {{- include "pool.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "pool.selector" . | nindent 6 }}
  store:
    uri: {{ include "pool.storeUri" . | quote }}
    {{- with .Values.store.endpoint }}
    endpoint: {{ quote . }}
    {{- end }}
    {{- with .Values.store.region }}
    region: {{ quote . }}
    {{- end }}
    {{- with .Values.store.existingSecret }}
    secretRef: {name: {{ quote . }}}
    {{- end }}
  {{- if not (kindIs "invalid" .Values.allowedSources) }}
  {{- if hasKey (.Values.pool.spec | default dict) "allowedSources" }}
  {{- fail "set allowedSources or pool.spec.allowedSources, and not both" }}
  {{- end }}
  allowedSources: {{ toJson .Values.allowedSources }}
  {{- end }}
  {{- if include "pool.hasSidecar" . }}
  sidecar:
    port: {{ int .Values.sidecar.port }}
    secretRef: {name: {{ include "pool.sidecarSecret" . | quote }}}
  {{- end }}
  {{- if .Values.restrictedApi.enabled }}
  restrictedApi:
    header: admin-key
    secretRef: {name: {{ include "pool.keySecret" . | quote }}}
  {{- end }}
  {{- if .Values.tls.enabled }}
  tls:
    serverName: {{ include "pool.serverName" . | quote }}
    caSecretRef: {name: {{ quote .Values.tls.existingSecret }}}
    {{- with .Values.tls.clientSecret }}
    clientSecretRef: {name: {{ quote . }}}
    {{- end }}
  {{- end }}
  {{- with .Values.pool.spec }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
