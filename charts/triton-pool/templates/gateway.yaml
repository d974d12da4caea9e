{{- define "pool.gatewayMetadata" -}}
name: {{ include "pool.name" . }}-gateway
namespace: {{ .Release.Namespace | quote }}
labels: {{- merge (include "pool.gatewaySelector" . | fromYaml) (include "pool.labels" . | fromYaml) | toYaml | nindent 2 }}
{{- end }}
{{- if (.Values.gateway).enabled }}
{{- $gateway := .Values.gateway }}
{{- $storeKeys := include "pool.readerSecret" . }}
{{- range list "inference" "model-config" }}
{{- if and $.Values.restrictedApi.enabled (has . $.Values.restrictedApi.apis) }}
{{- fail (printf "the gateway has no admin key, so take %s out of restrictedApi.apis. networkPolicy.clients can keep others from Triton" .) }}
{{- end }}
{{- end }}
{{- if eq (include "pool.serviceAccount" .) "default" }}
{{- fail "the gateway reads LoraAdapters, so it needs a service account other than default: set serviceAccount.name or serviceAccount.create" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pool.gatewayMetadata" . | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" $gateway.replicas) }}
  replicas: {{ int $gateway.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "pool.gatewaySelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "pool.gatewaySelector" . | fromYaml) $gateway.podLabels | toYaml | nindent 8 }}
      {{- with $gateway.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- /* The pool's own, which may be its identity at the store. Triton's pods get no token. */}}
      serviceAccountName: {{ include "pool.serviceAccount" . | quote }}
      automountServiceAccountToken: true
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds $gateway.drainSeconds }}
      {{- include "pool.anyPod" . | nindent 6 }}
      containers:
        - name: gateway
          image: {{ include "pool.image" (list . .Values.images.sidecar) }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          command: [triton-lora, gateway]
          args:
            - --pool={{ include "pool.name" . }}
            - --namespace={{ .Release.Namespace }}
            {{- include "pool.storeFlags" . | nindent 12 }}
            - --api-keys=/secrets/gateway
            - --max-body-bytes={{ int $gateway.maxBodyBytes }}
            - --max-batch={{ int $gateway.maxBatch }}
            {{- if .Values.tls.enabled }}
            - --tls-ca=/secrets/tls/ca.crt
            - --tls-server-name={{ include "pool.serverName" . }}
            {{- if .Values.tls.clientSecret }}
            - --tls-client=/secrets/tls-client
            {{- end }}
            {{- end }}
          env:
            - {name: HOME, value: /tmp}
            {{- if $storeKeys }}
            - {name: AWS_EC2_METADATA_DISABLED, value: "true"}
            {{- end }}
            {{- with $gateway.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9090}
          {{- /* It listens once it has read the adapters. */}}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int .Values.preStopSeconds | quote }}]
          resources: {{- toYaml $gateway.resources | nindent 12 }}
          securityContext: {{- include "pool.securityContext" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: api-keys, mountPath: /secrets/gateway, readOnly: true}
            {{- if $storeKeys }}
            - {name: store-keys, mountPath: /secrets/store, readOnly: true}
            {{- end }}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            {{- if .Values.tls.clientSecret }}
            - {name: tls-client, mountPath: /secrets/tls-client, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - {name: scratch, emptyDir: {sizeLimit: 512Mi}}
        - name: api-keys
          secret: {secretName: {{ include "pool.gatewaySecret" . | quote }}}
        {{- with $storeKeys }}
        - name: store-keys
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- if .Values.tls.enabled }}
        {{- /* Without Triton's private key. */}}
        - name: tls
          secret: {secretName: {{ quote .Values.tls.existingSecret }}, items: [{key: ca.crt, path: ca.crt}]}
        {{- with .Values.tls.clientSecret }}
        - name: tls-client
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- end }}
      {{- range $field, $value := merge (pick $gateway "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints") (pick .Values "priorityClassName") }}
      {{- with $value }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "pool.gatewayMetadata" . | nindent 2 }}
  {{- with $gateway.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- include "pool.gatewaySelector" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
    {{- if eq $gateway.service.type "ClusterIP" }}
    - {name: metrics, port: 9090, targetPort: metrics}
    {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "pool.gatewayMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [triton-lora.dev], resources: [loraadapters], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "pool.gatewayMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "pool.name" . }}-gateway}
subjects:
  - {kind: ServiceAccount, name: {{ include "pool.serviceAccount" . | quote }}, namespace: {{ .Release.Namespace | quote }}}
{{- if .Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "pool.gatewayMetadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "pool.gatewaySelector" . | nindent 6 }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "pool.gatewayMetadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "pool.gatewaySelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- with .Values.networkPolicy.gatewayClients }}
    - from: {{ toJson . }}
      ports: [{port: 8080}]
    {{- end }}
    {{- with .Values.networkPolicy.monitoring }}
    - from: {{ toJson . }}
      ports: [{port: 9090}]
    {{- end }}
{{- end }}
{{- end }}
