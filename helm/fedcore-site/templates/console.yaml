{{- if .Values.console.enabled }}
{{ include "site.console.ingress" (list $ "worker") }}
{{- end }}
