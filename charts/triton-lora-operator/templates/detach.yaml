{{- /* This hook removes the finalizers. Without it, a LoraAdapter that is deleted after the uninstall
would wait for ever, and so would its namespace. The rights to stop the operator exist only while the hook runs. */}}
{{- define "operator.hook" }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: {{ . | quote }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- if .Values.detachOnUninstall }}
{{- $name := include "operator.name" . }}
{{- $hook := print ($name | trunc 56 | trimSuffix "-") "-detach" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "operator.metadata" (list $ $hook .Release.Namespace) }}
  {{- include "operator.hook" 0 }}
rules:
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [{{ $name }}]
    verbs: [get]
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: [{{ $name }}]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
{{ include "operator.binding" (list $ "Role" $hook .Release.Namespace) }}
  {{- include "operator.hook" 1 }}
---
apiVersion: batch/v1
kind: Job
{{ include "operator.metadata" (list $ $hook .Release.Namespace) }}
  {{- include "operator.hook" 2 }}
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 280
  template:
    metadata:
      # Not the operator's labels: the hook waits for all pods with those to end.
      labels: {{- merge (dict "app.kubernetes.io/name" (print .Chart.Name "-detach")) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "operator.pod" . | nindent 6 }}
      containers:
        - name: detach
          command:
            - triton-lora
            - detach
            - {{ $name }}
            - --namespace={{ .Release.Namespace }}
            {{- range .Values.watchNamespaces | default (list "*") }}
            - --from={{ . }}
            {{- end }}
          {{- include "operator.container" . | nindent 10 }}
{{- end }}
