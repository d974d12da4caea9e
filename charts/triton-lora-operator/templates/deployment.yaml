{{- if not (has .Values.defaultBackend (list "tensorrt" "onnxruntime")) }}
{{- fail "defaultBackend must be tensorrt or onnxruntime" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "operator.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "operator.labels" . | nindent 4 }}
spec:
  # There is no leader election, so two must never run at once. Models serve on while none does.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "operator.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "operator.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "operator.name" . }}
      enableServiceLinks: false
      {{- with .Values.images.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . | quote }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: {{ include "operator.image" (list $ .Values.images.operator) }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          command: [triton-lora, operator]
          env:
            - name: TRITON_LORA_BUILDER_IMAGE
              value: {{ include "operator.image" (list $ .Values.images.builder) }}
            - name: TRITON_LORA_TENSORRT_IMAGE
              value: {{ include "operator.image" (list $ .Values.images.tensorrtBuilder) }}
            - name: TRITON_LORA_IMAGE_PULL_POLICY
              value: {{ .Values.images.pullPolicy | quote }}
            - name: TRITON_LORA_IMAGE_PULL_SECRETS
              value: {{ toJson .Values.images.pullSecrets | quote }}
            - name: TRITON_LORA_DEFAULT_BACKEND
              value: {{ .Values.defaultBackend | quote }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
