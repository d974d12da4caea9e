{{- $policy := .Values.networkPolicy -}}
{{- if $policy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "pool.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "pool.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  {{- /* A rule without peers would admit everyone, so it is left out. */}}
  ingress:
    {{- with $policy.clients }}
    - from: {{ toJson . }}
      ports: [{port: 8000}, {port: 8001}]
    {{- end }}
    {{- with $policy.operator }}
    - from: {{ toJson . }}
      ports: [{port: 8001}{{ if include "pool.hasSidecar" $ }}, {port: {{ int $.Values.sidecar.port }}}{{ end }}]
    {{- end }}
    {{- if (.Values.gateway).enabled }}
    - from:
        - podSelector:
            matchLabels: {{- include "pool.gatewaySelector" . | nindent 14 }}
      ports: [{port: 8001}]
    {{- end }}
    {{- with $policy.monitoring }}
    - from: {{ toJson . }}
      ports: [{port: 8002}]
    {{- end }}
  {{- with $policy.egress }}
  egress: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
