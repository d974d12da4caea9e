{{- $name := include "operator.name" . }}
{{- $metadata := include "operator.metadata" (list $ $name .Release.Namespace) }}
apiVersion: v1
kind: Service
{{ $metadata }}
spec:
  clusterIP: None
  selector: {{- include "operator.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: {{ .Values.metrics.port }}
      targetPort: http
{{- if .Values.metrics.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ $metadata }}
    {{- with .Values.metrics.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "operator.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.metrics.serviceMonitor.interval }}
      # So that `namespace` stays the adapter's.
      honorLabels: true
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ include "operator.job" . | quote }}
{{- end }}
{{- if .Values.metrics.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ $metadata }}
    {{- with .Values.metrics.prometheusRule.labels }}{{ toYaml . | nindent 4 }}{{ end }}
{{- $job := printf "job=%q" (include "operator.job" .) }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | replace `job="triton-lora-operator"` $job | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ $metadata }}
    {{- with .Values.metrics.dashboard.labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  triton-lora-operator.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
