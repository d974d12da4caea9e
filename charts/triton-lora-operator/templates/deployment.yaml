{{- $name := include "operator.name" . }}
apiVersion: apps/v1
kind: Deployment
{{ include "operator.metadata" (list $ $name .Release.Namespace) }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels: {{- include "operator.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "operator.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "operator.pod" . | nindent 6 }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "operator.selector" $ | nindent 14 }}
        {{- end }}
        {{- end }}
      containers:
        - name: operator
          command: [triton-lora, operator]
          {{- include "operator.container" . | nindent 10 }}
          env:
            - name: TRITON_LORA_BUILDER_IMAGE
              value: {{ include "operator.image" (list $ .Values.images.builder) }}
            - name: TRITON_LORA_TENSORRT_IMAGE
              value: {{ include "operator.image" (list $ .Values.images.tensorrtBuilder) }}
            - name: TRITON_LORA_TENSORRT_LLM_IMAGE
              value: {{ include "operator.image" (list $ .Values.images.tensorrtLlmBuilder) }}
            - name: TRITON_LORA_IMAGE_PULL_POLICY
              value: {{ .Values.images.pullPolicy | quote }}
            - name: TRITON_LORA_IMAGE_PULL_SECRETS
              value: {{ .Values.images.pullSecrets | default list | toJson | quote }}
            - name: TRITON_LORA_DEFAULT_BACKEND
              value: {{ .Values.defaultBackend | quote }}
            - name: TRITON_LORA_NAMESPACES
              value: {{ .Values.watchNamespaces | default list | toJson | quote }}
            - name: TRITON_LORA_CLUSTER_READS
              value: {{ .Values.rbac.clusterScoped | quote }}
            - name: TRITON_LORA_LEASE_NAME
              value: {{ $name }}
            - name: TRITON_LORA_LEASE_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: TRITON_LORA_LEASE_SECONDS
              value: {{ .Values.leaseSeconds | quote }}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: TRITON_LORA_IDENTITY
              value: $(POD_NAME)_$(POD_UID)
            - name: TRITON_LORA_HTTP_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: TRITON_LORA_HTTP_PORT
              value: {{ .Values.metrics.port | quote }}
            - name: TRITON_LORA_LOG_FORMAT
              value: {{ .Values.logs.format }}
            - name: TRITON_LORA_LOG_LEVEL
              value: {{ .Values.logs.level }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ .Values.metrics.port }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          {{- with .Values.extraVolumeMounts }}
          volumeMounts: {{- toYaml . | nindent 12 }}
          {{- end }}
      {{- with .Values.extraVolumes }}
      volumes: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- if and .Values.podDisruptionBudget.enabled (gt (int .Values.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "operator.metadata" (list $ $name .Release.Namespace) }}
spec:
  maxUnavailable: 1
  # A pod that cannot start must not hold up a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "operator.selector" . | nindent 6 }}
{{- end }}
