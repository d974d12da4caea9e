{{- /* Helm renders this file first, as the last by name. */}}
{{- if not .Values.rbac }}
{{- fail "--reuse-values leaves out this chart's new defaults: use --reset-then-reuse-values" }}
{{- end }}
