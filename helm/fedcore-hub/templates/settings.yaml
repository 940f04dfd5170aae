apiVersion: v1
kind: ConfigMap
metadata: {{- include "hub.metadata" (list $ "settings") | nindent 2 }}
data:
  {{- range list "coordinator" "operator" "doorkeeper" }}
  {{ . }}.json: | {{- include (print "hub.settings." .) $ | nindent 4 }}
  {{- end }}
  nats.conf: | {{- include "hub.settings.nats" . | nindent 4 }}
