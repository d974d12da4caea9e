{{- /* A hook makes the Secrets in the cluster, so that no rendering holds a secret or differs from the
last. It runs the sidecar's image before anything else changes, so an image that cannot be pulled
fails the upgrade and leaves the pool as it was. */}}
{{- define "pool.hookMetadata" -}}
{{- $root := first . -}}
name: {{ include "pool.name" $root }}-secrets
namespace: {{ $root.Release.Namespace | quote }}
labels: {{- include "pool.labels" $root | nindent 2 }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- $keys := dict }}
{{- if and (include "pool.hasSidecar" .) (not .Values.sidecar.existingSecret) }}
{{- $_ := set $keys (include "pool.sidecarSecret" .) "token" }}
{{- end }}
{{- if and .Values.restrictedApi.enabled (not .Values.restrictedApi.existingSecret) }}
{{- $_ := set $keys (include "pool.keySecret" .) "key" }}
{{- end }}
{{- if and (.Values.gateway).enabled (not .Values.gateway.existingSecret) }}
{{- $_ := set $keys (include "pool.gatewaySecret" .) "key" }}
{{- end }}
{{- if $keys }}
{{- $hook := print (include "pool.name" .) "-secrets" }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "pool.hookMetadata" (list . 0) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "pool.hookMetadata" (list . 0) | nindent 2 }}
rules:
  # The Job creates by server-side apply, for which RBAC ties `create` to the names too.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ keys $keys | sortAlpha | toJson }}
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "pool.hookMetadata" (list . 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $hook }}}
subjects:
  - {kind: ServiceAccount, name: {{ $hook }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "pool.hookMetadata" (list . 2) | nindent 2 }}
spec:
  backoffLimit: 2
  # Within Helm's own five minutes.
  activeDeadlineSeconds: 280
  # A tool that applies the hook as a plain Job could not replace a finished one.
  ttlSecondsAfterFinished: 300
  template:
    metadata:
      # Not the pool's labels, or the pod would count as a replica. A mesh's proxy would never end.
      labels: {app.kubernetes.io/name: {{ .Chart.Name }}-secrets, sidecar.istio.io/inject: "false"}
      annotations: {linkerd.io/inject: disabled}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $hook }}
      {{- include "pool.pod" . | nindent 6 }}
      containers:
        - name: secrets
          image: {{ include "pool.image" (list . .Values.images.sidecar) }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          command: [python, -m, triton_lora.sidecar.pool_secrets]
          args:
            - {{ .Release.Namespace | quote }}
            {{- range $name, $key := $keys }}
            - {{ $name }}/{{ $key }}
            {{- end }}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext: {{- include "pool.securityContext" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
