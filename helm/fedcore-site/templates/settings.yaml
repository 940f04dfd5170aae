apiVersion: v1
kind: ConfigMap
metadata: {{- include "site.metadata" (list $ "settings") | nindent 2 }}
data:
  site.yaml: | {{- include "site.settings" . | nindent 4 }}
  pool.json: |
    {"format": 1, "probes": {"host": "0.0.0.0", "port": 8080}, "cache": "/cache/segments"}
{{- if not .Values.loginSecret }}
{{- $_ := required "The site has no credentials. Give the values.yaml that \"fedcore site add\" wrote, with -f." .Values.hub.password }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "site.metadata" (list $ "login") | nindent 2 }}
data:
  login.json: {{ toJson .Values.hub | b64enc }}
{{- end }}
