{{- define "pool.triton" -}}
{{- $local := include "pool.hasSidecar" . -}}
name: triton
image: {{ include "pool.image" (list . .Values.images.triton) }}
imagePullPolicy: {{ .Values.images.pullPolicy }}
{{- $command := .Values.command }}
{{- if .Values.cudaCompatibility }}
{{- /* The image's own script links these libraries in, which a read-only root does not allow. */}}
{{- $script := `LD_LIBRARY_PATH=/usr/local/cuda/compat/lib.real:$LD_LIBRARY_PATH exec "$@"` }}
{{- $command = concat (list "sh" "-c" $script "sh") $command }}
{{- end }}
command: {{ toJson $command }}
args:
  - --model-repository={{ if $local }}/models{{ else }}{{ include "pool.remoteRepository" . }}{{ end }}
  - --model-control-mode=explicit
  {{- /* Without this, one failed load would take the replica out of the Service for good. */}}
  - --strict-readiness=false
  - --disable-auto-complete-config
  - --exit-timeout-secs={{ int .Values.drainSeconds }}
  {{- if and (int .Values.cudaPoolMiB) (not (include "pool.httpThreads" .)) }}
  {{- range until (int .Values.gpus | default (int (contains "nvidia.com/" (toJson .Values.resources) | ternary 1 0))) }}
  - --cuda-memory-pool-byte-size={{ . }}:{{ mul $.Values.cudaPoolMiB 1048576 }}
  {{- end }}
  {{- end }}
  {{- with include "pool.httpThreads" . }}
  - --http-thread-count={{ . }}
  {{- end }}
  {{- if .Values.restrictedApi.enabled }}
  {{- $restriction := printf "%s:admin-key=$(TRITON_API_KEY)" (join "," .Values.restrictedApi.apis) }}
  - {{ printf "--http-restricted-api=%s" $restriction | quote }}
  - {{ printf "--grpc-restricted-protocol=%s" $restriction | quote }}
  {{- end }}
  {{- if .Values.tls.enabled }}
  - --grpc-use-ssl=true
  - --grpc-server-cert=/secrets/tls/tls.crt
  - --grpc-server-key=/secrets/tls/tls.key
  {{- if .Values.tls.clientSecret }}
  - --grpc-use-ssl-mutual=true
  - --grpc-root-cert=/secrets/tls/ca.crt
  {{- end }}
  {{- end }}
  {{- range .Values.extraArgs }}
  - {{ quote . }}
  {{- end }}
env:
  {{- /* CUDA and Python keep their caches there. */}}
  - {name: HOME, value: /tmp}
  {{- /* These turn off the telemetry of onnxruntime and of Hugging Face's libraries. */}}
  - {name: ORT_DISABLE_TELEMETRY, value: "1"}
  - {name: HF_HUB_DISABLE_TELEMETRY, value: "1"}
  - {name: DO_NOT_TRACK, value: "1"}
  {{- if (.Values.vllm).enabled }}
  {{- /* torch looks the user's name up, and the pod's uid may have none. */}}
  - {name: USER, value: triton}
  {{- end }}
  {{- if and .Values.tensorrtLlm.enabled .Values.tensorrtLlm.orchestrator }}
  - {name: TRTLLM_ORCHESTRATOR, value: "1"}
  {{- end }}
  {{- if .Values.restrictedApi.enabled }}
  - name: TRITON_API_KEY
    valueFrom:
      secretKeyRef: {name: {{ include "pool.keySecret" . | quote }}, key: key}
  {{- end }}
  {{- if not $local }}
  {{- with .Values.store.region }}
  - {name: AWS_DEFAULT_REGION, value: {{ quote . }}}
  {{- end }}
  {{- with $secret := include "pool.readerSecret" . }}
  - {name: AWS_EC2_METADATA_DISABLED, value: "true"}
  {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" "AWS_SESSION_TOKEN" }}
  - name: {{ . }}
    valueFrom:
      secretKeyRef: {name: {{ quote $secret }}, key: {{ . }}, optional: {{ eq . "AWS_SESSION_TOKEN" }}}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- with .Values.extraEnv }}{{ toYaml . | nindent 2 }}{{ end }}
ports:
  - {name: http, containerPort: 8000}
  - {name: grpc, containerPort: 8001}
  - {name: metrics, containerPort: 8002}
startupProbe:
  httpGet: {path: /v2/health/live, port: http}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 600
livenessProbe:
  httpGet: {path: /v2/health/live, port: http}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 12
{{- /* An empty Triton calls itself ready. This readiness model is loaded last. */}}
readinessProbe:
  httpGet: {path: /v2/models/triton-lora-ready/ready, port: http}
  {{- with .Values.readinessProbe }}{{ toYaml . | nindent 2 }}{{ end }}
lifecycle:
  preStop:
    exec:
      command: [sleep, {{ int .Values.preStopSeconds | quote }}]
resources: {{- include "pool.resources" . | nindent 2 }}
securityContext: {{- include "pool.securityContext" . | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: scratch, mountPath: /tmp}
  - {name: shared-memory, mountPath: /dev/shm}
  {{- if $local }}
  {{- /* A model that wrote into its own folder would be reloaded at the next switch. */}}
  - {name: repository, mountPath: /models, readOnly: true}
  {{- end }}
  {{- if .Values.tls.enabled }}
  - {name: tls, mountPath: /secrets/tls, readOnly: true}
  {{- end }}
  {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end -}}

{{- define "pool.sidecar" -}}
{{- $keys := include "pool.readerSecret" . -}}
name: sidecar
image: {{ include "pool.image" (list . .Values.images.sidecar) }}
imagePullPolicy: {{ .Values.images.pullPolicy }}
restartPolicy: Always
command: [triton-lora, sidecar]
args:
  {{- include "pool.storeFlags" . | nindent 2 }}
  - --repository=/models
  - --token-file=/secrets/sidecar/token
  - --records=/records
  - --port={{ int .Values.sidecar.port }}
  {{- with .Values.sidecar.repositorySize }}
  - --size-limit={{ . }}
  {{- end }}
  {{- if .Values.restrictedApi.enabled }}
  - --triton-keys=/secrets/api-key
  {{- end }}
  {{- if .Values.tls.enabled }}
  - --tls-ca=/secrets/tls/ca.crt
  {{- if .Values.tls.clientSecret }}
  - --tls-client=/secrets/tls-client
  {{- end }}
  {{- end }}
env:
  - name: POD_UID
    valueFrom:
      fieldRef: {fieldPath: metadata.uid}
  - name: NODE_NAME
    valueFrom:
      fieldRef: {fieldPath: spec.nodeName}
  {{- if $keys }}
  - {name: AWS_EC2_METADATA_DISABLED, value: "true"}
  {{- end }}
  {{- with .Values.sidecar.extraEnv }}{{ toYaml . | nindent 2 }}{{ end }}
ports:
  - {name: sidecar, containerPort: {{ int .Values.sidecar.port }}}
startupProbe:
  httpGet: {path: /healthz, port: sidecar}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
{{- /* A high threshold, since the pod leaves its Services while any of its containers restarts. */}}
livenessProbe:
  httpGet: {path: /healthz, port: sidecar}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 12
resources: {{- toYaml .Values.sidecar.resources | nindent 2 }}
securityContext: {{- include "pool.securityContext" . | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: repository, mountPath: /models}
  - {name: sidecar-token, mountPath: /secrets/sidecar, readOnly: true}
  - {name: records, mountPath: /records, readOnly: true}
  {{- if $keys }}
  - {name: store-keys, mountPath: /secrets/store, readOnly: true}
  {{- end }}
  {{- if .Values.restrictedApi.enabled }}
  - {name: api-key, mountPath: /secrets/api-key, readOnly: true}
  {{- end }}
  {{- if .Values.tls.enabled }}
  - {name: tls-ca, mountPath: /secrets/tls, readOnly: true}
  {{- if .Values.tls.clientSecret }}
  - {name: tls-client, mountPath: /secrets/tls-client, readOnly: true}
  {{- end }}
  {{- end }}
  {{- with .Values.sidecar.extraVolumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end -}}

{{- define "pool.storeFlags" -}}
- --store={{ include "pool.storeUri" . }}
{{- with .Values.store.endpoint }}
- {{ printf "--endpoint=%s" . | quote }}
{{- end }}
{{- with .Values.store.region }}
- {{ printf "--region=%s" . | quote }}
{{- end }}
{{- if include "pool.readerSecret" . }}
- --store-keys=/secrets/store
{{- end }}
{{- end -}}
