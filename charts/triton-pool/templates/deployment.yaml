{{- $local := include "pool.hasSidecar" . -}}
{{- if and .Values.tensorrtLlm.orchestrator (not .Values.tensorrtLlm.enabled) -}}
{{- fail "tensorrtLlm.orchestrator needs tensorrtLlm.enabled" -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pool.metadata" . | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" .Values.replicas) }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    {{- if eq (.Values.strategy.type | default "") "Recreate" }}
    type: Recreate
    {{- else }}
    {{- toYaml .Values.strategy | nindent 4 }}
    {{- end }}
  selector:
    matchLabels: {{- include "pool.selector" . | nindent 6 }}
  template:
    metadata:
      {{- /* Without the chart's version, so that an upgrade alone restarts no Triton. */}}
      labels: {{- merge (include "pool.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- /* On EKS, the pod's cloud identity then goes to the sidecar alone. */}}
      {{- $annotations := ternary (dict "eks.amazonaws.com/skip-containers" "triton") dict (eq $local "true") }}
      {{- with mergeOverwrite $annotations (.Values.podAnnotations | default dict) }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "pool.serviceAccount" . | quote }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.drainSeconds 5 }}
      {{- include "pool.pod" . | nindent 6 }}
      {{- if $local }}
      initContainers:
        - {{ include "pool.sidecar" . | indent 10 | trim }}
      {{- end }}
      containers:
        - {{ include "pool.triton" . | indent 10 | trim }}
      volumes:
        - name: scratch
          emptyDir: { {{- with .Values.scratchSize }}sizeLimit: {{ . }}{{ end -}} }
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemorySize }}}
        {{- if $local }}
        - name: repository
          emptyDir: { {{- with .Values.sidecar.repositorySize }}sizeLimit: {{ . }}{{ end -}} }
        - name: sidecar-token
          secret: {secretName: {{ include "pool.sidecarSecret" . | quote }}}
        - name: records
          configMap: {name: triton-lora-records, optional: true}
        {{- with include "pool.readerSecret" . }}
        - name: store-keys
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- if .Values.restrictedApi.enabled }}
        - name: api-key
          secret: {secretName: {{ include "pool.keySecret" . | quote }}}
        {{- end }}
        {{- if .Values.tls.enabled }}
        - name: tls-ca
          secret: {secretName: {{ quote .Values.tls.existingSecret }}, items: [{key: ca.crt, path: ca.crt}]}
        {{- with .Values.tls.clientSecret }}
        - name: tls-client
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- end }}
        {{- end }}
        {{- if .Values.tls.enabled }}
        - name: tls
          secret: {secretName: {{ required "tls.enabled needs tls.existingSecret" .Values.tls.existingSecret | quote }}}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- range $field, $value := pick .Values "affinity" "topologySpreadConstraints" "runtimeClassName" }}
      {{- with $value }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
