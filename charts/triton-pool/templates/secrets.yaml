{{- if and (include "pool.hasSidecar" .) (not .Values.sidecar.existingSecret) }}
---
{{ include "pool.randomSecret" (list . (include "pool.sidecarSecret" .) "token") }}
{{- end }}
{{- if and .Values.restrictedApi.enabled (not .Values.restrictedApi.existingSecret) }}
---
{{ include "pool.randomSecret" (list . (include "pool.keySecret" .) "key") }}
{{- end }}
