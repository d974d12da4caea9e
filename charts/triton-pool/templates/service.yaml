apiVersion: v1
kind: Service
metadata:
  {{- include "pool.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "pool.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
    {{- if eq .Values.service.type "ClusterIP" }}
    - {name: metrics, port: 8002, targetPort: metrics}
    {{- end }}
