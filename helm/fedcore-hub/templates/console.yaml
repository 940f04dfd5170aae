{{- if .Values.console.enabled }}
{{- $console := list $ "console" }}
{{- $mounts := list (dict "name" "settings" "mountPath" "/etc/fedcore/settings" "readOnly" true) (dict "name" "tmp" "mountPath" "/tmp") }}
{{- $mounts = append $mounts (dict "name" "login" "mountPath" "/etc/fedcore/login" "readOnly" true) }}
{{- $command := list "fedcore" "console" "--hub" "/etc/fedcore/settings/coordinator.json" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "hub.metadata" $console | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "hub.selector" $console | nindent 6 }}
  template:
    metadata:
      labels: {{- include "hub.selector" $console | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "hub.placed" (list $ .Values.console) | nindent 6 }}
      containers: {{- include "hub.console.containers" (list $ $command (dict "volumeMounts" $mounts)) | nindent 8 }}
      volumes: {{- include "hub.volumes" . | nindent 8 }}
{{ include "hub.console.ingress" $console }}
{{- end }}
