{{- range ternary (list "coordinator" "nats") (list "coordinator") .Values.nats.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "hub.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "hub.selector" (list $ .) | nindent 6 }}
{{- end }}
