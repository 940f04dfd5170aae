{{- if .Values.pool.enabled }}
{{- $pool := list $ "pool" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "site.metadata" $pool | nindent 2 }}
spec:
  replicas: {{ .Values.pool.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # there may be no spare GPU
  selector:
    matchLabels: {{- include "site.selector" $pool | nindent 6 }}
  template: {{- include "site.pod" $pool | nindent 4 }}
{{- end }}
